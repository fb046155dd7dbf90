// The sizes to which heaps round their objects.
#pragma once

#include <stddef.h>

enum {
    STEPS = 8, // Size classes per doubling.
    GRAIN = 16,
};

static inline unsigned class_for(size_t size) {
    size_t grains = size ? (size - 1) / GRAIN : 0;
    if (grains < STEPS)
        return grains;
    unsigned shift = 60 - __builtin_clzl(grains);
    return shift * STEPS + (grains >> shift);
}

static inline size_t class_size(unsigned class) {
    if (class < STEPS)
        return (size_t)(class + 1) * GRAIN;
    return (size_t)(class % STEPS + STEPS + 1) * GRAIN << (class / STEPS - 1);
}
