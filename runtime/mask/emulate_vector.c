// Carries out the SSE and AVX forms that the C library's string functions use, and AVX2's gathers,
// on the registers in a signal frame.
#include "instruction.h"

#include <cpuid.h>
#include <string.h>

enum { LANE = 16, HALF_LANE = 8, REGISTERS = 16 };
enum { XSAVE_LOW_LANES = 160, XSAVE_HEADER = 512, XSAVE_HIGH_LANES = 576, XSAVE_LEAF = 0xd };
enum component { LOW_LANES = 1, HIGH_LANES = 2, AVX512_HALVES = 6 };

struct vector {
    uint8_t bytes[2 * LANE];
};

static uint64_t *components(const struct instruction *instruction) {
    return (uint64_t *)((char *)instruction->context->uc_mcontext.fpregs + XSAVE_HEADER);
}

// A component that is not marked in the header is all zeros, whatever its bytes are.
static uint8_t *lane(const struct instruction *instruction, unsigned number, enum component which) {
    uint8_t *lanes = (uint8_t *)instruction->context->uc_mcontext.fpregs +
                     (which == LOW_LANES ? XSAVE_LOW_LANES : XSAVE_HIGH_LANES);
    if (!(*components(instruction) >> which & 1))
        memset(lanes, 0, (size_t)REGISTERS * LANE);
    *components(instruction) |= 1U << which;
    return lanes + (size_t)number * LANE;
}

static void clear_avx512_half(const struct instruction *instruction, unsigned number) {
    static unsigned offset; // `cpuid` is slow in a virtual machine.
    if (!(*components(instruction) >> AVX512_HALVES & 1))
        return;
    unsigned unused[3];
    if (!offset)
        __cpuid_count(XSAVE_LEAF, AVX512_HALVES, unused[0], offset, unused[1], unused[2]);
    memset((char *)instruction->context->uc_mcontext.fpregs + offset + number * 2UL * LANE, 0,
           2UL * LANE);
}

static void get(const struct instruction *instruction, unsigned number, struct vector *value) {
    memcpy(value->bytes, lane(instruction, number, LOW_LANES), LANE);
    if (instruction->vector > LANE)
        memcpy(value->bytes + LANE, lane(instruction, number, HIGH_LANES), LANE);
}

static void set(const struct instruction *instruction, const struct vector *value) {
    memcpy(lane(instruction, instruction->reg, LOW_LANES), value->bytes, LANE);
    if (instruction->encoding == LEGACY)
        return;
    if (instruction->vector > LANE || *components(instruction) >> HIGH_LANES & 1)
        memcpy(lane(instruction, instruction->reg, HIGH_LANES), value->bytes + LANE, LANE);
    clear_avx512_half(instruction, instruction->reg);
}

enum form { UNKNOWN, LOAD, STORE, INSERT, EQUAL_BYTES, LESSER_BYTES };

static enum form form_of(const struct instruction *instruction) {
    enum prefix prefix = instruction->prefix;
    // clang-format off
    switch (instruction->opcode) {
    case 0x110: case 0x128:
        return LOAD;
    case 0x111: case 0x113: case 0x117: case 0x129: case 0x12b:
        return STORE;
    case 0x112: case 0x116:
        return prefix <= PREFIX_66 ? INSERT : UNKNOWN;
    default:
        break;
    }
    // With no prefix, these are for MMX.
    switch (prefix == BARE ? 0 : instruction->opcode) {
    case 0x16e: case 0x16f: case 0x1f0:
        return LOAD;
    case 0x17e:
        return prefix == PREFIX_F3 ? LOAD : STORE;
    case 0x17f: case 0x1d6: case 0x1e7:
        return STORE;
    case 0x174:
        return EQUAL_BYTES;
    case 0x1da:
        return LESSER_BYTES;
    default:
        return UNKNOWN;
    }
    // clang-format on
}

bool emulate_vector(const struct instruction *instruction, uintptr_t alias) {
    enum form form = instruction->encoding == EVEX ? UNKNOWN : form_of(instruction);
    if (form == UNKNOWN)
        return false;
    struct vector value = {0}, operand = {0};
    size_t size = instruction->size;
    uint8_t *part = value.bytes + ((instruction->opcode | 1) == 0x117 ? HALF_LANE : 0);
    bool has_three_operands = instruction->encoding == VEX && form != STORE;
    if (form != LOAD)
        get(instruction, has_three_operands ? instruction->other : instruction->reg, &value);
    if (form == STORE)
        mask_memmove((void *)alias, part, size);
    else
        mask_memmove(form <= INSERT ? part : operand.bytes, (void *)alias, size);
    for (size_t i = 0; form > INSERT && i < size; i++) {
        uint8_t left = value.bytes[i], right = operand.bytes[i];
        value.bytes[i] =
            form == EQUAL_BYTES ? -(left == right) : left ^ ((left ^ right) & -(right < left));
    }
    if (form != STORE)
        set(instruction, &value);
    explicit_bzero(&value, sizeof value);
    explicit_bzero(&operand, sizeof operand);
    *instruction_pointer(instruction) += instruction->length;
    return true;
}

static uint8_t *element(const struct instruction *instruction, unsigned number, size_t offset) {
    return lane(instruction, number, offset < LANE ? LOW_LANES : HIGH_LANES) + offset % LANE;
}

// An element that has been fetched is crossed off in the mask, so a gather can start again.
void emulate_gather(const struct instruction *instruction, uintptr_t fault) {
    size_t size = instruction->size, index_size = instruction->opcode & 1 ? 8 : 4;
    for (size_t i = 0; i < instruction->vector / (size > index_size ? size : index_size); i++) {
        uint8_t *wanted = element(instruction, instruction->other, i * size);
        uint64_t index = 0;
        memcpy(&index, element(instruction, instruction->index, i * index_size), index_size);
        uintptr_t address =
            instruction->address + sign_extended(index, index_size) * instruction->scale;
        bool is_near = address / PAGE == fault / PAGE || fault - address < size;
        if (!(wanted[size - 1] & 0x80) || !is_near)
            continue;
        mask_memmove(element(instruction, instruction->reg, i * size),
                     (void *)(mask_alias_of(fault) + (address - fault)), size);
        memset(wanted, 0, size);
    }
}
