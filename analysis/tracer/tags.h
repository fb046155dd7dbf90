// What a byte's tags say of it.
#pragma once

#include <stdint.h>

// Each client gives the two low bits a meaning of its own. Both say that data flowed from a secret.
// The others are set apart because they also reach lengths and pointers, and only masking uses
// them.
enum {
    DIRECT_TAGS = 3,
    TAG_CHOSEN = 4,  // It was made from the flags or the mask of a comparison with a secret.
    TAG_STEERED = 8, // A secret address or branch picked it. It picks nothing in turn.
    PICKING_TAGS = DIRECT_TAGS | TAG_CHOSEN,
};

// The tags of what is made from flags that have these.
static inline uint8_t tags_chosen(uint8_t tags) {
    return (tags & PICKING_TAGS ? TAG_CHOSEN : 0) | (tags & TAG_STEERED);
}
