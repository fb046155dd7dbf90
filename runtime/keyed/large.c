// Large objects. Each is a private mapping in the alias of its key alone, and its shadow is filled
// as it is used. A range of offsets has a power of two as its size, and keeps that.
#include "keyed.h"

#include "../permissions.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

// What a page of the shadow covers. So much is left free after each object.
enum { STRETCH = PAGE * GRANULE };

static struct slab *free_ranges[ZONES][KEY_SHIFT];
static uintptr_t used[ZONES];

// With a zero after the object, so that a string function stops there and its range is reported.
static size_t whole_pages(size_t size) {
    return (padded_size(size) + PAGE) & -(size_t)PAGE;
}

// They have the upper half of a domain's zone, and of all the offsets.
static uintptr_t first_of(unsigned zone) {
    return zone == ORDINARY ? (uintptr_t)1 << (KEY_SHIFT - 1)
                            : (2 * (uintptr_t)zone + 1) << (ZONE_SHIFT - 1);
}

static struct slab *make_range(unsigned zone, size_t size) {
    uintptr_t first = first_of(zone), start = (first + used[zone] + size - 1) & -size;
    if (start + size > first + first_of(zone == ORDINARY ? zone : 0))
        return NULL;
    struct slab *slab = records_take(sizeof *slab + 24);
    if (!slab)
        return NULL;
    char *after = (char *)(slab + 1);
    *slab = (struct slab){.start = start,
                          .slot_size = size,
                          .slot_count = 1,
                          .free_slots = (void *)(after + 8),
                          .labels = (void *)(after + 16)};
    *slab->free_slots = 1;
    used[zone] = start + size - first;
    return slab;
}

static uint8_t key_at(uintptr_t offset) {
    const struct slab *slab = keyed.slabs[offset_of(offset) / UNIT];
    return slab ? slab->slots[0].key : 0;
}

// Returns it with a new key, and not yet live.
static struct slab *take_range(unsigned zone, size_t alignment, size_t size) {
    if (size >> (KEY_SHIFT - 1) || alignment >> (KEY_SHIFT - 1))
        return NULL;
    size_t needed = size + STRETCH > alignment ? size + STRETCH : alignment;
    unsigned order = 64 - __builtin_clzl(needed - 1);
    if (order == KEY_SHIFT)
        return NULL;
    space_lock();
    struct slab *slab = free_ranges[zone][order];
    if (slab)
        free_ranges[zone][order] = slab->next;
    else
        slab = make_range(zone, (size_t)1 << order);
    if (slab)
        slab->slots[0].key = key_choose(slab->slots[0].key, key_at(slab->start - 1),
                                        key_at(slab->start + slab->slot_size), -1);
    space_unlock();
    return slab;
}

static void give_range_back(struct slab *slab) {
    struct slab **list = &free_ranges[zone_of(slab->start)][__builtin_ctzl(slab->slot_size)];
    space_lock();
    slab->next = *list;
    *list = slab;
    space_unlock();
}

static void *start_of(struct slab *slab) {
    return (void *)object_start((struct object){slab, 0});
}

// The units up to its guard and the last one lead to it. Reports look at no others.
static void *make_live(struct slab *slab, size_t size) {
    for (uintptr_t at = slab->start; at < slab->start + size + STRETCH; at += UNIT)
        keyed.slabs[at / UNIT] = slab;
    keyed.slabs[(slab->start + slab->slot_size - 1) / UNIT] = slab;
    slab->large_size = size;
    *slab->free_slots = 0;
    return start_of(slab);
}

static void clear_shadow(const struct slab *slab) {
    uint8_t *shadow = keyed.shadow + slab->start / GRANULE;
    size_t size = whole_pages(slab->large_size / GRANULE + 1);
    if (KERNEL(madvise, shadow, size, MADV_DONTNEED) != 0)
        memset(shadow, 0, size);
}

static bool map(struct slab *slab, size_t size, int protection) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    void *start = start_of(slab);
    return KERNEL(mmap, start, whole_pages(size), protection, flags, -1, 0) == (long)start;
}

void *large_allocate(unsigned zone, size_t alignment, size_t size) {
    struct slab *slab = take_range(zone, alignment, size);
    if (!slab)
        return NULL;
    bool is_usable = map(slab, size, PROT_READ | PROT_WRITE);
    if (is_usable && zone != ORDINARY) {
        is_usable = pages_protect(zone, start_of(slab), whole_pages(size));
        is_usable ? pages_lock(start_of(slab), whole_pages(size))
                  : pages_unmap(start_of(slab), whole_pages(size));
    }
    if (is_usable)
        return make_live(slab, size);
    give_range_back(slab);
    return NULL;
}

bool large_free(struct object object, uintptr_t address) {
    struct slab *slab = object.slab;
    if (object_start(object) != address ||
        __atomic_exchange_n(slab->free_slots, 1, __ATOMIC_RELAXED))
        return false;
    int error = errno;
    clear_shadow(slab);
    pages_unmap((void *)address, whole_pages(slab->large_size));
    give_range_back(slab);
    errno = error;
    return true;
}

// Moves the pages, not the bytes. NULL if that cannot be done.
void *large_resize(struct object object, size_t size) {
    struct slab *old = object.slab, *slab = old;
    char *start = start_of(old);
    size_t old_size = old->large_size, before = whole_pages(old_size), after = whole_pages(size);
    if (zone_of(old->start) != ORDINARY || size < LARGE)
        return NULL;
    if (size > old->slot_size - STRETCH && !(slab = take_range(ORDINARY, 0, size)))
        return NULL;
    bool has_room = slab == old || map(slab, size, PROT_NONE);
    int flags = slab == old ? 0 : MREMAP_MAYMOVE | MREMAP_FIXED;
    if (!has_room || (before != after && KERNEL(mremap, start, before, after, flags,
                                                slab == old ? NULL : start_of(slab)) == -1)) {
        if (has_room && slab != old)
            pages_unmap(start_of(slab), after);
        if (slab != old)
            give_range_back(slab);
        return NULL;
    }
    if (slab != old || size < old_size)
        clear_shadow(old);
    if (size < old_size)
        memset(start + size, 0, after - size);
    if (slab != old) {
        *old->free_slots = 1;
        give_range_back(old);
    }
    return make_live(slab, size);
}

// This runs in the middle of checked code, and so leaves the vector registers alone.
__attribute__((target("general-regs-only"))) void large_fill_shadow(struct object object,
                                                                    uintptr_t address) {
    uintptr_t start = offset_of(address) & -(uintptr_t)STRETCH;
    uintptr_t end = object.slab->start + object.slab->large_size + GRANULE - 1;
    size_t count = (end - start < STRETCH ? end - start : STRETCH) / GRANULE;
    uint8_t *bytes = keyed.shadow + start / GRANULE, key = object.slab->slots[0].key;
    if (count && (bytes[0] != key || bytes[count - 1] != key))
        __asm__ volatile("rep stosb" : "+D"(bytes), "+c"(count) : "a"(key) : "memory");
}

void large_relock(void) {
    for (unsigned zone = 0; zone < DOMAINS; zone++) {
        for (uintptr_t at = first_of(zone); at < first_of(zone) + used[zone]; at += STRETCH) {
            struct slab *slab = keyed.slabs[at / UNIT];
            if (slab && slab->start == at && !*slab->free_slots)
                pages_lock(start_of(slab), whole_pages(slab->large_size));
        }
    }
}
