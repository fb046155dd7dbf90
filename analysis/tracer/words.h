// Tags, eight at a time.
#pragma once

#include <stdint.h>

#define EACH_BYTE 0x0101010101010101ULL

typedef uint64_t __attribute__((may_alias, aligned(1))) word;

static inline uint64_t low_bytes(uint64_t tags, unsigned count) {
    return count >= 8 ? tags : tags & ((1ULL << 8 * count) - 1);
}

static inline void set_low_bytes(uint8_t *tags, unsigned count, uint64_t value) {
    uint64_t changed = low_bytes(*(word *)tags ^ value, count);
    if (changed)
        *(word *)tags ^= changed;
}

static inline uint8_t fold(uint64_t tags) {
    tags |= tags >> 32;
    tags |= tags >> 16;
    return (uint8_t)(tags | tags >> 8);
}
