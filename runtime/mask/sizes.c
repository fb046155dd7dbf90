// How many bytes an instruction's memory operand has. One that is too small would let a single step
// see masked bytes, so whatever is not listed here has none.
#include "instruction.h"

// clang-format off
static size_t x87_size(const struct instruction *instruction) {
    static const uint8_t sizes[8][8] = {
        {4, 4, 4, 4, 4,   4,  4,   4}, {4, 0, 4, 4, 28, 2,  28, 2},
        {4, 4, 4, 4, 4,   4,  4,   4}, {4, 4, 4, 4, 0,  10, 0,  10},
        {8, 8, 8, 8, 8,   8,  8,   8}, {8, 8, 8, 8, 108, 0, 108, 2},
        {2, 2, 2, 2, 2,   2,  2,   2}, {2, 2, 2, 2, 10, 8,  10, 8}};
    return sizes[instruction->opcode % 8][instruction->reg % 8];
}

static size_t general_size(const struct instruction *instruction) {
    unsigned opcode = instruction->opcode, group = instruction->reg % 8;
    size_t width = instruction->width, by_lowest_bit = opcode & 1 ? width : 1;
    size_t stack_word = width == 2 ? 2 : 8;
    switch (opcode) {
    case 0x00 ... 0x3f:
        return opcode & 4 ? 0 : by_lowest_bit;
    case 0x80 ... 0x8b: case 0xc0: case 0xc1: case 0xc6: case 0xc7: case 0xd0 ... 0xd3: case 0xf6:
    case 0xf7: case 0xfe: case 0x1b0: case 0x1b1: case 0x1c0: case 0x1c1:
        return by_lowest_bit;
    case 0x69: case 0x6b: case 0x140 ... 0x14f: case 0x1a3 ... 0x1a5: case 0x1ab ... 0x1ad:
    case 0x1af: case 0x1b3: case 0x1b8: case 0x1ba ... 0x1bd: case 0x1c3:
        return width;
    case 0x63:
        return width == 2 ? 2 : 4;
    case 0x8f: // With any other group, it starts one of AMD's own encodings.
        return group ? 0 : stack_word;
    case 0xd8 ... 0xdf:
        return x87_size(instruction);
    case 0xff:
        return group < 2 ? width : group & 1 ? 0 : stack_word;
    case 0x190 ... 0x19f: case 0x1b6: case 0x1be:
        return 1;
    case 0x1b7: case 0x1bf:
        return 2;
    case 0x1c7: // cmpxchg8b and cmpxchg16b
        return group != 1 ? 0 : instruction->is_wide ? 16 : 8;
    case 0x2f0: // crc32 or movbe
        return instruction->prefix == PREFIX_F2 ? 1 : width;
    case 0x2f1:
        return width;
    default:
        return 0;
    }
}

// Of pmovzx and its kin, by the opcode's low bits: the part of a vector that lies in memory.
static size_t narrowed(const struct instruction *instruction) {
    static const uint8_t divisors[] = {2, 4, 8, 2, 4, 2};
    return instruction->vector / divisors[instruction->opcode % 8];
}

static size_t first_map_size(const struct instruction *instruction, size_t element) {
    enum prefix prefix = instruction->prefix;
    size_t vector = instruction->vector;
    size_t real = prefix == PREFIX_F3 ? 4 : prefix == PREFIX_F2 ? 8 : vector;
    bool is_mmx = prefix == BARE && instruction->encoding == LEGACY;
    bool is_evex = instruction->encoding == EVEX;
    size_t widened = is_evex && instruction->is_wide ? vector : vector / 2;
    switch (instruction->opcode & 0xff) {
    case 0x10: case 0x11: case 0x14: case 0x15: case 0x28: case 0x29: case 0x2b: case 0x51 ... 0x59:
    case 0x5c ... 0x5f: case 0xc2: case 0xc6:
        return real;
    case 0x12: case 0x13: case 0x16: case 0x17:
        return prefix == PREFIX_F3 || vector > 16 ? vector : 8;
    case 0x2a:
        return prefix >= PREFIX_F3 ? element : 8;
    case 0x2c: case 0x2d:
        return prefix == BARE ? 8 : real;
    case 0x2e: case 0x2f:
        return prefix == BARE ? 4 : 8;
    case 0x5a:
        return prefix == BARE ? vector / 2 : real;
    case 0x6e: case 0x7e:
        return prefix == PREFIX_F3 ? 8 : element;
    case 0x90: case 0x91: // kmov
        return (prefix == BARE ? 2 : 1) * (instruction->is_wide ? 4 : 1);
    case 0xae: // fxsave, fxrstor, ldmxcsr and stmxcsr
        return instruction->reg % 8 < 2 ? 512 : instruction->reg % 8 < 4 ? 4 : 0;
    case 0xc4:
        return 2;
    case 0xd6:
        return 8;
    case 0xd1 ... 0xd3: case 0xe1: case 0xe2: case 0xf1 ... 0xf3: // The count of a shift.
        return is_mmx ? 8 : 16;
    case 0xe6:
        return prefix == PREFIX_F3 ? widened : vector;
    case 0x5b:
        return vector;
    case 0x60 ... 0x62:
        return is_mmx ? 4 : vector;
    case 0x63 ... 0x6d: case 0x6f ... 0x76: case 0x7c: case 0x7d: case 0x7f: case 0xd0: case 0xd4:
    case 0xd5: case 0xd8 ... 0xe0: case 0xe3 ... 0xe5: case 0xe7 ... 0xf0: case 0xf4 ... 0xf6:
    case 0xf8 ... 0xfe:
        return is_mmx ? 8 : vector;
    default:
        return 0;
    }
}

static size_t second_map_size(const struct instruction *instruction, size_t element) {
    unsigned opcode = instruction->opcode & 0xff;
    size_t vector = instruction->vector;
    bool is_evex = instruction->encoding == EVEX;
    if (is_evex && instruction->prefix == PREFIX_F3 && opcode >= 0x10 && opcode < 0x36 &&
        opcode % 16 < 6)
        return narrowed(instruction);
    switch (opcode) {
    case 0x13:
        return vector / 2;
    case 0x18: case 0x58:
        return 4;
    case 0x19: case 0x59:
        return 8;
    case 0x1a: case 0x5a:
        return 16;
    case 0x1b: case 0x5b:
        return 32;
    case 0x20 ... 0x25: case 0x30 ... 0x35:
        return narrowed(instruction);
    case 0x78: case 0x79:
        return opcode - 0x77;
    case 0x90 ... 0x93:
        return is_evex ? 0 : element;
    case 0x96 ... 0x9f: case 0xa6 ... 0xaf: case 0xb6 ... 0xbf: // Fused multiplications.
        return opcode & 1 && opcode % 16 > 8 ? element : vector;
    case 0xf2 ... 0xf7:
        return element;
    case 0x2c ... 0x2f:
        return is_evex ? 0 : vector;
    case 0xc8 ... 0xcd:
        return instruction->encoding == LEGACY ? vector : 0;
    case 0x00 ... 0x12: case 0x14 ... 0x17: case 0x1c ... 0x1f: case 0x26 ... 0x2b:
    case 0x36 ... 0x41: case 0x44 ... 0x47: case 0x64 ... 0x66: case 0x70 ... 0x73:
    case 0x75 ... 0x77: case 0x7d ... 0x7f: case 0x83: case 0x8c ... 0x8f: case 0xb4: case 0xb5:
    case 0xcf: case 0xdb ... 0xdf:
        if (instruction->prefix == BARE)
            return 8;
        return instruction->prefix == PREFIX_66 || is_evex ? vector : 0;
    default:
        return 0;
    }
}

static size_t third_map_size(const struct instruction *instruction, size_t element) {
    switch (instruction->opcode & 0xff) {
    case 0x14: case 0x20:
        return 1;
    case 0x15:
        return 2;
    case 0x0a: case 0x17: case 0x21:
        return 4;
    case 0x0b:
        return 8;
    case 0x16: case 0x22: case 0xf0:
        return element;
    case 0x18: case 0x19: case 0x38: case 0x39:
        return 16;
    case 0x1a: case 0x1b: case 0x3a: case 0x3b:
        return 32;
    case 0x1d:
        return instruction->vector / 2;
    case 0x0f:
        return instruction->prefix == BARE ? 8 : instruction->vector;
    case 0x00 ... 0x06: case 0x08: case 0x09: case 0x0c ... 0x0e: case 0x1e: case 0x1f: case 0x23:
    case 0x25: case 0x3e ... 0x44: case 0x46: case 0x4a ... 0x4c: case 0x60 ... 0x63:
    case 0x70 ... 0x73: case 0xcc: case 0xce: case 0xcf: case 0xdf:
        return instruction->vector;
    default:
        return 0;
    }
}
// clang-format on

size_t instruction_size(const struct instruction *instruction) {
    size_t element = instruction->is_wide ? 8 : 4;
    size_t size = instruction->encoding == LEGACY ? general_size(instruction) : 0;
    if (size)
        return size;
    unsigned map = instruction->opcode >> 8;
    size = map == 1   ? first_map_size(instruction, element)
           : map == 2 ? second_map_size(instruction, element)
           : map == 3 ? third_map_size(instruction, element)
                      : 0;
    return size && instruction->broadcasts ? element : size;
}
