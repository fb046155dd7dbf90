#include "shadow.h"

struct region *shadow_regions[REGION_COUNT];

// Writing only what changes keeps the shadow of untagged memory out of the resident set.
static void put(uintptr_t address, uint8_t tags) {
    uint8_t *shadow = shadow_tags(address);
    if (*shadow != tags)
        *shadow = tags;
}

void shadow_fill(uintptr_t address, size_t size, uint8_t tags) {
    for (size_t i = 0; i < size; i++)
        put(address + i, tags);
}

void shadow_copy(uintptr_t to, uintptr_t from, size_t size) {
    for (size_t i = 0; i < size; i++)
        put(to + i, *shadow_tags(from + i));
}

void shadow_set_owner(uintptr_t address, size_t size, uint32_t object) {
    for (size_t i = 0; i == 0 || i < size; i += GRANULE)
        *shadow_owner(address + i) = object;
}

uint8_t shadow_union(uintptr_t address, size_t size) {
    uint8_t tags = 0;
    for (size_t i = 0; i < size; i++)
        tags |= *shadow_tags(address + i);
    return tags;
}

unsigned shadow_longest_run(uintptr_t address, size_t size, uint8_t tags) {
    unsigned longest = 0;
    unsigned run = 0;
    for (size_t i = 0; i < size && longest < LONGEST_RUN; i++) {
        run = *shadow_tags(address + i) & tags ? run + 1 : 0;
        if (run > longest)
            longest = run;
    }
    return longest;
}
