// Tells which file an address lies in.
#pragma once

#include "mask/mask.h"

// The library of the domains that holds an address, or 0.
static inline unsigned library_at(uintptr_t address) {
    for (unsigned i = 1; i < sealed.tables->image_count; i++)
        if (address - sealed.biases[i] < sealed.images[i].size)
            return i;
    return 0;
}

static inline uint32_t place_of(uintptr_t address) {
    address = origin_of(address);
    unsigned image = library_at(address);
    return image ? sealed.images[image].first_place + (address - sealed.biases[image]) : 0;
}
