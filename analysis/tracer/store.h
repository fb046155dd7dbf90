// Memory and containers for the tracer, which runs without a C library.
#pragma once

#include <dr_api.h>
#include <stddef.h>
#include <stdint.h>

// Zeroed address space that costs memory only where it is touched. Never released.
void *store_reserve(size_t size);

// Zeroed memory that lasts as long as the process. The caller holds the tracer's lock.
void *store_take(size_t size);

// A hash map from non-zero keys to values that start as zero.
struct map {
    struct map_entry {
        uint64_t key;
        uint64_t value;
    } * entries;
    size_t capacity;
    size_t used;
};

// The pointer is good until the next call on the same map.
uint64_t *map_at(struct map *map, uint64_t key);
bool map_has(const struct map *map, uint64_t key);

_Noreturn void fail(const char *cause);
