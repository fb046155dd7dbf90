// Address space for memory that has mask shares.
#include "../lockdown/hooks.h"
#include "mask.h"

#include <sys/mman.h>

// Below the program and all other stacks; `threads.c` says why.
#define LOWEST_PLACE ((uintptr_t)1 << 44)
#define PLACES ((uintptr_t)3 << 44)

enum { TRIES = 32 };

size_t planes_size;

static bool reserve_at(char *start, size_t size) {
    char *found = (char *)KERNEL(mmap, start, size, PROT_NONE,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (found == start)
        KERNEL(madvise, start, size, MADV_DONTDUMP);
    else if (found != MAP_FAILED)
        KERNEL(munmap, found, size);
    return found == start;
}

// A small reservation leaves out the gap up to its masks, which would count against RLIMIT_AS.
char *planes_reserve(size_t size) {
    size_t masks = size > STRIPE ? size : STRIPE;
    size_t beyond = size + STRIPE + PAGE - masks;
    for (int try = 0; try < TRIES; try++) {
        uintptr_t place = lockdown_place ? lockdown_place() : LOWEST_PLACE + random_word() % PLACES;
        char *start = (char *)(place & -(2 * STRIPE));
        if (!reserve_at(start, size))
            continue;
        if (reserve_at(start + masks, beyond)) {
            planes_size += beyond;
            return start;
        }
        KERNEL(munmap, start, size);
    }
    stop_starting("cannot reserve address space for masked memory; raise `ulimit -v`");
}

void *planes_data_share(void *address) {
    char *data = (char *)address - MASK_DISTANCE;
    return (uintptr_t)address & STRIPE && mask_alias_of((uintptr_t)alias_of(data)) ? data : address;
}
