// Moves tags byte for byte where a flow alone would smear them over a register.
//
// Masked code stores a narrow value by merging it into a whole word. If its tags spread to the rest
// of the word, every neighbour of a secret would soon pass for one.
#pragma once

#include "../flow.h"

enum { MOST_TERMS = 3, NO_INPUT = 0xff };

// The tags of an operand, or its value.
typedef union {
    _Alignas(VECTOR_SIZE) uint8_t bytes[VECTOR_SIZE];
    uint64_t words[VECTOR_SIZE / 8];
} vector;

struct shape {
    enum {
        SHAPE_NONE,
        SHAPE_SWAP,
        SHAPE_SELECT, // A `cmov`. The outcome of its condition is captured.
        SHAPE_AND,
        SHAPE_AND_NOT,
        SHAPE_OR,
        SHAPE_PERMUTE,
        // These move the bits of the other term as the control says.
        SHAPE_LEFT,
        SHAPE_RIGHT,
        SHAPE_SIGNED_RIGHT,
        SHAPE_ROTATE_LEFT,
        SHAPE_ROTATE_RIGHT,
        SHAPE_CLEAR_HIGH,
        SHAPE_DEPOSIT,
        SHAPE_EXTRACT,
    } kind;
    uint8_t control; // A term, or NO_INPUT.
    uint8_t lane;    // In bytes.
    bool has_lane_counts;
    // The instruction's sources.
    struct term {
        enum { VALUE_UNKNOWN, VALUE_IMMEDIATE, VALUE_CAPTURED, VALUE_IN_MEMORY } value;
        uint8_t input; // Of the flow.
        reg_id_t reg;
        int64_t immediate;
    } terms[MOST_TERMS];
    // Runs the instruction itself on the terms, and on the old result after them.
    void (*permute)(vector *operands);
    uintptr_t constant_page; // The last that it found read-only.
};

// NULL if the flow says all.
struct shape *shape_of(void *context, instr_t *instr, struct flow *flow);

// Turns the old tags of the first output into the new ones. Returns false if a value that this
// needs is not known. `captured` holds the terms' registers.
bool shape_apply(struct shape *shape, const struct flow *flow, const vector *inputs,
                 const uint64_t *addresses, const uint8_t *captured, vector *result);

static inline unsigned term_captured_size(const struct term *term) {
    return term->value != VALUE_CAPTURED    ? 0
           : reg_is_gpr(term->reg)          ? 8
           : reg_is_strictly_xmm(term->reg) ? 16
                                            : 32;
}
