// Linked with module.c, or with a library made of it. Prints its mappings if `work` succeeds.
// With -DSTRAY, an immediate holds the bytes of WRPKRU and another those of XRSTOR.
#include "maps.h"

int work(void);

int main(void) {
#ifdef STRAY
    volatile unsigned wrpkru = 0xef010f, xrstor = 0x28ae0f;
    if (wrpkru % 1000 != 375 || xrstor % 1000 != 999)
        return 1;
#endif
    return work() ? print_maps() : 1;
}
