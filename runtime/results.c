// What a gate does for the few functions that leave secrets and public bytes side by side.
#include "heap.h"

void *lend_or_wipe(void *result, unsigned lent_bytes, char *first_argument) {
    if (!(lent_bytes & WIPES_INSTEAD))
        return heap_lend(result, lent_bytes);
    if ((int)(intptr_t)result == 0)
        clear_bytes(first_argument + (lent_bytes - WIPES_INSTEAD) / 256, lent_bytes % 256);
    return result;
}
