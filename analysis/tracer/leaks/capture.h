// Makes a block record values as well as addresses, in a buffer of their own.
#pragma once

#include "shapes.h"

enum { BLOCK_SIZE = 16 };

// What is known of a flow beyond its operands.
struct detail {
    struct shape *shape;
    uint8_t captured_size; // Of the registers that the shape needs.
    uint8_t stored_blocks; // After those come this many, as the store left them.
    bool is_judged_later;  // Its store is read from memory, before anything else runs.
    bool is_generator;     // It uses the thread's generator of masks.
};

// Called once `instrument.c` has added its own code.
void capture_block(void *context, instrlist_t *code, struct block *block, struct detail *details);
// Whether an instruction's stores cannot be captured, so that it must end its block.
bool capture_is_too_wide(instr_t *instr);
