// Hands out address space to the arenas, and opens them. A page never goes to another arena, so no
// object that is lent lies where a withheld one did.
#include "arenas.h"

#include <pthread.h>
#include <sys/mman.h>

enum { MOST_ARENAS = 8192, GROWTH = 1 << 20, SHARE_OF_ADDRESS_LIMIT = 8 };
enum { LENT_ZONE, WITHHELD_ZONE, DOUBTFUL_ZONE, RECORDS_ZONE, ZONES };

#define LARGEST_ZONE ((size_t)1 << 38)
#define READ_WRITE (PROT_READ | PROT_WRITE)

struct arena *lent_arena, *withheld_arena;
struct bytes arenas_space;

static struct zone {
    struct bytes space;
    uintptr_t used;
    uintptr_t usable;
} zones[ZONES];

static struct slab **slab_of_unit;
static struct arena *arenas[MOST_ARENAS];
static unsigned arena_count;
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static void arenas_lock(void) {
    pthread_mutex_lock(&mutex);
}

static void arenas_unlock(void) {
    pthread_mutex_unlock(&mutex);
}

static void after_fork_in_child(void) {
    mutex = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
}

// Returns 0 if the zone or the machine's memory is used up.
static uintptr_t take(struct zone *zone, size_t size, size_t alignment) {
    uintptr_t start = (zone->used + alignment - 1) & -alignment;
    if (start > zone->space.end || size > zone->space.end - start)
        return 0;
    uintptr_t usable = (start + size + GROWTH - 1) & -(uintptr_t)GROWTH;
    if (usable > zone->usable) {
        size_t added = usable - zone->usable;
        if (zone == &zones[LENT_ZONE] ? KERNEL(mprotect, zone->usable, added, READ_WRITE) != 0
                                      : !pages_close(zone->usable, added, READ_WRITE))
            return 0;
        zone->usable = usable;
    }
    zone->used = start + size;
    return start;
}

static void *take_record(size_t size) {
    return (void *)take(&zones[RECORDS_ZONE], size, sizeof(void *));
}

struct arena *arena_make(void) {
    arenas_lock();
    struct arena *arena = arena_count < MOST_ARENAS ? take_record(sizeof *arena) : NULL;
    if (arena)
        arenas[arena_count++] = arena;
    arenas_unlock();
    return arena;
}

static struct slab *place_slab(struct arena *arena, size_t object_size) {
    // At most an eighth is left over.
    size_t size = (object_size + UNIT - 1) / UNIT * UNIT;
    while (size % object_size > size / 8)
        size += UNIT;
    size_t count = size / object_size, alignment = object_size & -object_size;
    int zone = arena->is_open ? LENT_ZONE : arena == withheld_arena ? WITHHELD_ZONE : DOUBTFUL_ZONE;
    uintptr_t start = take(&zones[zone], size, alignment > UNIT ? alignment : UNIT);
    struct slab *slab = start ? take_record(sizeof *slab + (count + 63) / 64 * 8) : NULL;
    if (!slab)
        return NULL;
    *slab = (struct slab){.start = start,
                          .size = size,
                          .object_size = object_size,
                          .arena = arena,
                          .next_in_arena = arena->slabs,
                          .slot_count = count};
    arena->slabs = slab;
    for (uintptr_t unit = start; unit < start + size; unit += UNIT)
        slab_of_unit[(unit - arenas_space.start) / UNIT] = slab;
    return slab;
}

struct slab *slab_make(struct arena *arena, size_t object_size) {
    arenas_lock();
    struct slab *slab = place_slab(arena, object_size);
    arenas_unlock();
    return slab;
}

struct slab *slab_at(uintptr_t address) {
    return bytes_hold(arenas_space, address) ? slab_of_unit[(address - arenas_space.start) / UNIT]
                                             : NULL;
}

struct arena *arena_at(uintptr_t address) {
    const struct slab *slab = slab_at(address);
    return slab ? slab->arena : NULL;
}

static void open_slabs(const struct arena *arena) {
    for (const struct slab *slab = arena->slabs; slab; slab = slab->next_in_arena)
        if (bytes_hold(zones[DOUBTFUL_ZONE].space, slab->start))
            pages_open(slab->start, slab->size, READ_WRITE);
}

void arena_open(struct arena *arena) {
    arenas_lock();
    open_slabs(arena);
    arena->is_open = true;
    arenas_unlock();
}

void arenas_hand_over(uintptr_t address) {
    // Each call hands over several pointers, and the records have left the caches since the last.
    if (!bytes_hold(zones[DOUBTFUL_ZONE].space, address))
        return;
    struct arena *arena = arena_at(address);
    if (arena && !arena->is_open && arena->site && !arena->site->site.is_withheld)
        arena_open(arena);
}

bool arenas_protect(int protection) {
    for (const struct zone *zone = &zones[WITHHELD_ZONE]; zone <= &zones[DOUBTFUL_ZONE]; zone++)
        if (zone->usable > zone->space.start &&
            KERNEL(mprotect, zone->space.start, zone->usable - zone->space.start, protection) != 0)
            return false;
    for (unsigned i = 0; protection == PROT_NONE && i < arena_count; i++)
        if (arenas[i]->is_open && arenas[i] != lent_arena)
            open_slabs(arenas[i]);
    return true;
}

void arenas_start(void) {
    size_t zone_size = pages_allowance(LARGEST_ZONE, SHARE_OF_ADDRESS_LIMIT);
    size_t sizes[ZONES] = {zone_size, zone_size, zone_size, zone_size / 16 + GROWTH};
    size_t total = 3 * zone_size + sizes[RECORDS_ZONE];
    // The kernel counts these pages when they become writable, so a huge request fails as before.
    long mapped = KERNEL(mmap, 0, total + GROWTH, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == -1)
        stop_starting("cannot reserve address space for the program's heap; raise `ulimit -v`");
    sealed.sandbox_space = total;
    uintptr_t start = (mapped + GROWTH - 1) & -(uintptr_t)GROWTH;
    for (int i = 0; i < ZONES; start += sizes[i++])
        zones[i] = (struct zone){{start, start + sizes[i]}, start, start};
    slab_of_unit = take_record(3 * zone_size / UNIT * sizeof(struct slab *));
    lent_arena = arena_make();
    withheld_arena = arena_make();
    if (!slab_of_unit || !withheld_arena)
        stop_starting("no memory for the program's heap");
    lent_arena->is_open = true;
    pthread_atfork(arenas_lock, arenas_unlock, after_fork_in_child);
    arenas_space = (struct bytes){zones[0].space.start, zones[DOUBTFUL_ZONE].space.end};
}
