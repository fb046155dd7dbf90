// An instruction that faulted on masked memory, and the ways to carry it out.
#pragma once

#include "../signals.h"
#include "access.h"

#pragma GCC visibility push(hidden)

enum { RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, NO_REGISTER = 32 };
enum encoding { LEGACY, VEX, EVEX };
// The prefix that is part of an opcode, numbered as VEX does.
enum prefix { BARE, PREFIX_66, PREFIX_F3, PREFIX_F2 };

// An opcode with its map: 0x1b6 is `0f b6`, 0x2f0 is `0f 38 f0`, and 0x30f is `0f 3a 0f`.
struct instruction {
    ucontext_t *context;
    enum encoding encoding;
    enum prefix prefix;
    unsigned opcode;
    unsigned length;
    unsigned width;  // Of a general operand that is not a byte.
    unsigned vector; // Of a whole vector register.
    bool is_wide;    // The W bit.
    bool has_rex;
    bool broadcasts;
    bool has_opmask;
    unsigned reg;   // ModRM's, which may be part of the opcode.
    unsigned other; // VEX's.
    unsigned base, index, scale;
    int64_t immediate;
    uintptr_t address; // For a gather, without the index.
    size_t size;       // Of the memory operand, and never too small. 0 if that is unknown.
};

static inline greg_t *general_register(const struct instruction *instruction, unsigned number) {
    static const uint8_t places[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                     REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                     REG_R12, REG_R13, REG_R14, REG_R15};
    return &instruction->context->uc_mcontext.gregs[places[number]];
}

static inline greg_t *instruction_pointer(const struct instruction *instruction) {
    return &instruction->context->uc_mcontext.gregs[REG_RIP];
}

static inline int64_t sign_extended(uint64_t value, size_t size) {
    return (int64_t)(value << (64 - 8 * size)) >> (64 - 8 * size);
}

static inline bool is_string_form(const struct instruction *instruction) {
    unsigned opcode = instruction->opcode;
    return opcode >= 0xa4 && opcode <= 0xaf && (opcode | 1) != 0xa9;
}

static inline bool is_gather(const struct instruction *instruction) {
    return instruction->encoding == VEX && (instruction->opcode | 3) == 0x293;
}

// decode.c. False if the instruction is of no form that is known here.
bool instruction_decode(struct instruction *instruction, ucontext_t *context);

// sizes.c
size_t instruction_size(const struct instruction *instruction);

// The next ones return false for a form that they do not know. They move the instruction pointer.

// emulate_general.c
bool emulate_general(const struct instruction *instruction, uintptr_t alias);
// Sets the flags as `cmp` does.
void emulate_comparison(const struct instruction *instruction, uint64_t left, uint64_t right);
void emulate_result(const struct instruction *instruction, unsigned number, size_t size,
                    uint64_t value);

// emulate_vector.c
bool emulate_vector(const struct instruction *instruction, uintptr_t alias);
// Fetches the elements that lie in the page of `fault`, and leaves the rest to the processor.
void emulate_gather(const struct instruction *instruction, uintptr_t fault);

// emulate_string.c. Goes as far as the end of a page, and leaves the rest to the next fault.
void emulate_string(const struct instruction *instruction, struct signal_frame *frame);

// step.c. Returns why the instruction cannot run as a single step, or NULL once that is arranged.
const char *step_prepare(const struct instruction *instruction, uintptr_t alias, bool writes);

#pragma GCC visibility pop
