#include "store.h"

#include "system.h"

#include <sys/mman.h>

enum { ARENA_STEP = 16 << 20, FIRST_CAPACITY = 1024, HIGHEST_ERRNO = 4095 };

void fail(const char *cause) {
    dr_fprintf(STDERR, "harden tracer: %s\n", cause);
    dr_abort();
    __builtin_unreachable();
}

// DynamoRIO's allocators commit what they map, so sparse regions come from the kernel directly.
void *store_reserve(size_t size) {
    void *result = (void *)SYSTEM_CALL(mmap, 0, size, PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1);
    if ((uintptr_t)result >= (uintptr_t)-HIGHEST_ERRNO)
        fail("out of address space for shadow memory; lift `ulimit -v`");
    return result;
}

void *store_take(size_t size) {
    static char *next;
    static size_t left;
    size = (size + 15) & ~(size_t)15;
    if (size > left) {
        left = size > ARENA_STEP ? size : ARENA_STEP;
        next = store_reserve(left);
    }
    left -= size;
    next += size;
    return next - size;
}

static struct map_entry *probe(const struct map *map, uint64_t key) {
    size_t index = (key * 0x9e3779b97f4a7c15ULL) >> 32;
    for (;; index++) {
        struct map_entry *entry = &map->entries[index & (map->capacity - 1)];
        if (entry->key == key || entry->key == 0)
            return entry;
    }
}

static void grow(struct map *map) {
    struct map old = *map;
    map->capacity = old.capacity ? old.capacity * 2 : FIRST_CAPACITY;
    map->entries = store_take(map->capacity * sizeof *map->entries);
    for (size_t i = 0; i < old.capacity; i++)
        if (old.entries[i].key)
            *probe(map, old.entries[i].key) = old.entries[i];
}

bool map_has(const struct map *map, uint64_t key) {
    return map->capacity && probe(map, key)->key;
}

uint64_t *map_at(struct map *map, uint64_t key) {
    if (map->used * 2 >= map->capacity)
        grow(map);
    struct map_entry *entry = probe(map, key);
    if (!entry->key) {
        entry->key = key;
        map->used++;
    }
    return &entry->value;
}
