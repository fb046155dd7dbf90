// Remembers which pages are keyed mappings, and which hold a pool's keyed memory. A pool may have
// any number of blocks, and signal handlers ask, so this is a table with no lock.
#include "heap.h"
#include "own.h"

#include <sys/mman.h>

enum { ADDRESS_BITS = 47, REGION_PAGES = 1 << 20 };
enum { REGIONS = (1UL << ADDRESS_BITS) / PAGE / REGION_PAGES };

// A byte for each page.
static uint8_t *regions[REGIONS];

static size_t page_of(uintptr_t address) {
    return heap_place_of(address) / PAGE;
}

static uint8_t *region_of(size_t page) {
    size_t index = page / REGION_PAGES;
    return index < REGIONS ? __atomic_load_n(&regions[index], __ATOMIC_ACQUIRE) : NULL;
}

// Of two threads that meet here, one leaves a few untouched pages behind.
static uint8_t *add_region(size_t page) {
    long made = KERNEL(mmap, NULL, REGION_PAGES, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (made == -1 || KERNEL(mprotect, made, REGION_PAGES, PROT_READ | PROT_WRITE) != 0)
        stop_running("out of memory mappings; raise vm.max_map_count");
    __atomic_compare_exchange_n(&regions[page / REGION_PAGES], &(uint8_t *){NULL}, (uint8_t *)made,
                                false, __ATOMIC_RELEASE, __ATOMIC_RELAXED);
    return region_of(page);
}

void page_kinds_set(const void *start, size_t size, enum page_kind kind) {
    size_t last = page_of((uintptr_t)start + (size ? size - 1 : 0));
    for (size_t page = page_of((uintptr_t)start); page <= last; page++) {
        uint8_t *region = region_of(page);
        if (!region && kind != PAGE_OTHER && page / REGION_PAGES < REGIONS)
            region = add_region(page);
        if (!region)
            page |= REGION_PAGES - 1;
        else if (region[page % REGION_PAGES] != kind)
            region[page % REGION_PAGES] = kind;
    }
}

enum page_kind page_kind_at(uintptr_t address) {
    size_t page = page_of(address);
    const uint8_t *region = region_of(page);
    return region ? region[page % REGION_PAGES] : PAGE_OTHER;
}
