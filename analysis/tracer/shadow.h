// Shadow memory: a set of tags for each byte, and the owning heap object for each 16 bytes.
#pragma once

#include "store.h"
#include "tags.h"

enum { TAG_LONG_TERM = 1, TAG_CONNECTION = 2 };

enum { REGION_BITS = 30, REGION_COUNT = 1 << (47 - REGION_BITS), GRANULE = 16 };
#define REGION_SIZE ((size_t)1 << REGION_BITS)

struct region {
    uint8_t before[4096]; // Lets a single access or a short search run over either edge.
    uint8_t tags[REGION_SIZE];
    uint8_t after[4096];
    uint32_t owners[REGION_SIZE / GRANULE];
};

extern struct region *shadow_regions[REGION_COUNT];

static inline struct region *shadow_region(uintptr_t address) {
    struct region **slot = &shadow_regions[(address >> REGION_BITS) % REGION_COUNT];
    if (__builtin_expect(!*slot, 0))
        *slot = store_reserve(sizeof **slot);
    return *slot;
}

static inline uint8_t *shadow_tags(uintptr_t address) {
    return &shadow_region(address)->tags[address % REGION_SIZE];
}

static inline uint32_t *shadow_owner(uintptr_t address) {
    return &shadow_region(address)->owners[address % REGION_SIZE / GRANULE];
}

void shadow_fill(uintptr_t address, size_t size, uint8_t tags);
void shadow_copy(uintptr_t to, uintptr_t from, size_t size);
void shadow_set_owner(uintptr_t address, size_t size, uint32_t object);

// The union of the tags in a range.
uint8_t shadow_union(uintptr_t address, size_t size);

// The longest stretch of bytes with one of `tags` in a range, counted up to LONGEST_RUN.
enum { LONGEST_RUN = 32 };
unsigned shadow_longest_run(uintptr_t address, size_t size, uint8_t tags);
