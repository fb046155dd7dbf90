// Finds the length and the operands of an instruction that is known to have touched memory.
#include "instruction.h"

enum { REX_B = 1, REX_X = 2, REX_R = 4, REX_W = 8 };

struct reader {
    const uint8_t *at;
    unsigned rex;
    bool is_short;       // The operand-size prefix.
    bool adds_fs;        // A thread-local address.
    bool is_unsupported; // Addresses of 32 bits, or relative to gs.
};

static int64_t take(struct reader *reader, size_t size) {
    uint64_t value = 0;
    for (size_t i = 0; i < size; i++)
        value |= (uint64_t)*reader->at++ << 8 * i;
    return size ? sign_extended(value, size) : 0;
}

static void read_prefixes(struct instruction *instruction, struct reader *reader) {
    for (;; reader->at++) {
        uint8_t byte = *reader->at;
        if (byte == 0x66)
            reader->is_short = true;
        else if (byte == 0xf2 || byte == 0xf3)
            instruction->prefix = byte == 0xf2 ? PREFIX_F2 : PREFIX_F3;
        else if (byte == 0x64)
            reader->adds_fs = true;
        else if (byte == 0x65 || byte == 0x67)
            reader->is_unsupported = true;
        else if (byte != 0xf0 && (byte & 0xe7) != 0x26)
            break;
    }
    if (reader->is_short && !instruction->prefix)
        instruction->prefix = PREFIX_66;
    instruction->has_rex = (*reader->at & 0xf0) == 0x40;
    if (instruction->has_rex)
        reader->rex = *reader->at++;
}

// Returns the map. The bits that stand for REX's and the second register are stored inverted.
static unsigned read_vex(struct instruction *instruction, struct reader *reader) {
    uint8_t escape = *reader->at++;
    unsigned first = *reader->at;
    bool is_brief = escape == 0xc5;
    reader->at += !is_brief;
    unsigned second = *reader->at++;
    reader->rex = ~first >> 5 & (is_brief ? REX_R : REX_R | REX_X | REX_B);
    reader->rex |= !is_brief && second & 0x80 ? REX_W : 0;
    instruction->other = ~second >> 3 & 15;
    instruction->prefix = second & 3;
    instruction->encoding = escape == 0x62 ? EVEX : VEX;
    if (instruction->encoding == VEX) {
        instruction->vector = second & 4 ? 32 : 16;
        return is_brief ? 1 : first & 31;
    }
    unsigned third = *reader->at++;
    // These two bits name general registers beyond the sixteenth.
    reader->is_unsupported |= first & 8 || !(second & 4);
    instruction->vector = 16U << (third >> 5 & 3);
    instruction->broadcasts = third & 16;
    instruction->has_opmask = third & 7;
    return first & 7;
}

static unsigned read_map(struct instruction *instruction, struct reader *reader) {
    const uint8_t *at = reader->at;
    if (*at == 0x62 || *at == 0xc4 || *at == 0xc5)
        return read_vex(instruction, reader);
    unsigned map = *at != 0x0f ? 0 : at[1] == 0x38 ? 2 : at[1] == 0x3a ? 3 : 1;
    reader->at += map < 2 ? map : 2;
    return map;
}

static size_t immediate_size(const struct instruction *instruction) {
    size_t full = instruction->width == 2 ? 2 : 4;
    bool is_test = instruction->reg % 8 < 2;
    // clang-format off
    switch (instruction->opcode) {
    case 0x69: case 0x81: case 0xc7:
        return full;
    case 0xf6: case 0xf7:
        return !is_test ? 0 : instruction->opcode & 1 ? full : 1;
    case 0x6b: case 0x80: case 0x83: case 0xc0: case 0xc1: case 0xc6: case 0x170 ... 0x173:
    case 0x1a4: case 0x1ac: case 0x1ba: case 0x1c2: case 0x1c4 ... 0x1c6: case 0x300 ... 0x3ff:
        return 1;
    default:
        return 0;
    }
    // clang-format on
}

static uintptr_t value_of(const struct instruction *instruction, unsigned number) {
    return number == NO_REGISTER ? 0 : *general_register(instruction, number);
}

// The bit that `bt` and its kin take from a register may lie far outside their operand.
static int64_t bit_string_offset(const struct instruction *instruction) {
    if (instruction->encoding != LEGACY || (instruction->opcode | 0x18) != 0x1bb)
        return 0;
    int64_t bit = sign_extended(value_of(instruction, instruction->reg), instruction->width);
    return bit >> 3 & -(int64_t)instruction->width;
}

static bool read_operand(struct instruction *instruction, struct reader *reader) {
    const uint8_t *start = (const uint8_t *)*instruction_pointer(instruction);
    unsigned modrm = *reader->at++;
    unsigned mode = modrm >> 6, base = modrm & 7;
    instruction->reg = (modrm >> 3 & 7) | (reader->rex & REX_R ? 8 : 0);
    instruction->size = instruction_size(instruction);
    bool is_relative = !mode && base == RBP;
    if (mode == 3 || !instruction->size)
        return false;
    if (base == RSP) {
        unsigned sib = *reader->at++;
        unsigned index = (sib >> 3 & 7) | (reader->rex & REX_X ? 8 : 0);
        instruction->index = index == RSP && !is_gather(instruction) ? NO_REGISTER : index;
        instruction->scale = 1U << (sib >> 6);
        base = sib & 7;
    }
    bool has_base = mode || base != RBP;
    if (has_base)
        instruction->base = base | (reader->rex & REX_B ? 8 : 0);
    int64_t displacement = take(reader, mode == 1 ? 1 : mode || !has_base ? 4 : 0);
    if (mode == 1 && instruction->encoding == EVEX)
        displacement *= (int64_t)instruction->size;
    instruction->immediate = take(reader, immediate_size(instruction));
    instruction->length = reader->at - start;
    instruction->address =
        displacement + bit_string_offset(instruction) + value_of(instruction, instruction->base) +
        (is_gather(instruction) ? 0 : value_of(instruction, instruction->index)) *
            instruction->scale +
        (is_relative ? (uintptr_t)reader->at : 0) +
        (reader->adds_fs ? (uintptr_t)__builtin_thread_pointer() : 0);
    return true;
}

bool instruction_decode(struct instruction *instruction, ucontext_t *context) {
    *instruction = (struct instruction){
        .context = context, .vector = 16, .base = NO_REGISTER, .index = NO_REGISTER};
    const uint8_t *start = (const uint8_t *)*instruction_pointer(instruction);
    struct reader reader = {.at = start};
    read_prefixes(instruction, &reader);
    unsigned map = read_map(instruction, &reader);
    instruction->opcode = map << 8 | *reader.at++;
    instruction->is_wide = reader.rex & REX_W;
    instruction->width = instruction->is_wide ? 8 : reader.is_short ? 2 : 4;
    if (reader.is_unsupported)
        return false;
    if (!is_string_form(instruction))
        return read_operand(instruction, &reader);
    instruction->size = instruction->opcode & 1 ? instruction->width : 1;
    instruction->length = reader.at - start;
    return !reader.adds_fs;
}
