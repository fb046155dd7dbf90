// A very small assembler, with one buffer for code that runs often and one for detours.
#pragma once

#include "../store.h"

enum reg { AX, CX, DX, BX, SP, BP, SI, DI, R8, R9, R10, R11, R12, R13, R14, R15 };

// With a register and a memory operand, or two registers. A second byte comes after 0x0f.
enum opcode {
    ADD = 0x03,
    OR = 0x0b,
    SBB = 0x1b,
    AND = 0x23,
    SUB = 0x2b,
    XOR = 0x33,
    CMP = 0x3b,
    TEST = 0x85,
    STORE = 0x89,
    LOAD = 0x8b,
    LEA = 0x8d,
    LOAD_BYTE = 0x0fb6,
    LOAD_TWO_BYTES = 0x0fb7,
};

enum condition { BELOW = 0x2, NOT_BELOW = 0x3, EQUAL = 0x4, NOT_EQUAL = 0x5, ALWAYS };

struct output {
    uint8_t *next;
    uint8_t *end;
};

static inline void emit_bytes(struct output *out, uint64_t bytes, unsigned count) {
    for (; count; count--, bytes >>= 8)
        *out->next++ = (uint8_t)bytes;
}

static inline void emit_opcode(struct output *out, unsigned opcode, unsigned size, enum reg reg,
                               enum reg other) {
    if (size == 2)
        emit_bytes(out, 0x66, 1);
    if (size == 8 || reg >= R8 || other >= R8)
        emit_bytes(out, 0x40 | (size == 8) << 3 | (reg >> 3) << 2 | other >> 3, 1);
    if (opcode > 0xff)
        emit_bytes(out, opcode >> 8, 1);
    emit_bytes(out, opcode - (size == 1), 1);
}

static inline void emit_memory(struct output *out, enum opcode opcode, unsigned size, enum reg reg,
                               enum reg base, size_t offset) {
    bool is_near = offset < 128;
    emit_opcode(out, opcode, size, reg, base);
    emit_bytes(out, (is_near ? 0x40 : 0x80) | reg % 8 << 3 | base % 8, 1);
    if (base % 8 == SP)
        emit_bytes(out, 0x24, 1);
    emit_bytes(out, offset, is_near ? 1 : 4);
}

static inline void emit_registers(struct output *out, unsigned opcode, unsigned size, enum reg reg,
                                  enum reg other) {
    emit_opcode(out, opcode, size, reg, other);
    emit_bytes(out, 0xc0 | reg % 8 << 3 | other % 8, 1);
}

static inline void emit_negate(struct output *out, enum reg reg) {
    emit_registers(out, 0xf7, 8, 3, reg);
}

static inline void emit_shift_right(struct output *out, enum reg reg, unsigned bits) {
    emit_registers(out, 0xc1, 8, 5, reg);
    emit_bytes(out, bits, 1);
}

static inline void emit_shift_left(struct output *out, enum reg reg, unsigned bits) {
    emit_registers(out, 0xc1, 8, 4, reg);
    emit_bytes(out, bits, 1);
}

static inline void emit_rotate(struct output *out, enum reg reg, unsigned bits) {
    emit_registers(out, 0xc1, 8, 0, reg);
    emit_bytes(out, bits, 1);
}

static inline void emit_constant(struct output *out, enum reg reg, uint64_t value) {
    emit_opcode(out, 0xb8 + reg % 8, 8, AX, reg);
    emit_bytes(out, value, 8);
}

static inline void emit_push(struct output *out, enum reg reg) {
    emit_opcode(out, 0x50 + reg % 8, 4, AX, reg);
}

static inline void emit_pop(struct output *out, enum reg reg) {
    emit_opcode(out, 0x58 + reg % 8, 4, AX, reg);
}

static inline void emit_call(struct output *out, void *function) {
    emit_constant(out, AX, (uintptr_t)function);
    emit_registers(out, 0xff, 4, 2, AX);
}

static inline void emit_return(struct output *out) {
    emit_bytes(out, 0xc3, 1);
}

static inline void emit_jump(struct output *out, enum condition condition, const uint8_t *target) {
    if (condition == ALWAYS)
        emit_bytes(out, 0xe9, 1);
    else
        emit_bytes(out, 0x800f | condition << 8, 2);
    emit_bytes(out, target - (out->next + 4), 4);
}
