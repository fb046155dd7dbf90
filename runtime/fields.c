// Some objects hold a secret between fields that programs read, such as Mbed TLS's sessions. They
// are protected whole, and an instruction that stays within such a field runs as a single step.
//
// A fault tells only where an access starts, so its length is bounded from the instruction.
#include "faults.h"

enum { UNBOUNDED = 1 << 30, OPERAND_PREFIX = 0x66, REX_W = 0x08 };
enum { ESCAPE = 0x0f, EVEX = 0x62, VEX_3 = 0xc4, VEX_2 = 0xc5 };

// `length` is 0, 1 or 2 for 16, 32 or 64 bytes.
static size_t vector_bound(unsigned map, uint8_t opcode, unsigned length) {
    bool is_gather = map == 2 && ((opcode & 0xfc) == 0x90 || (opcode & 0xfc) == 0xa0);
    bool is_tile = map == 2 && (opcode & 0xfc) == 0x48;
    bool is_state = map == 1 && (opcode == 0xae || opcode == 0xc7);
    if (is_gather || is_tile || is_state)
        return UNBOUNDED;
    return map == 1 && (opcode == 0x6e || opcode == 0x7e) ? 8 : 16U << length;
}

static size_t escaped_bound(const uint8_t *code, size_t operand) {
    if ((code[0] & 0xf6) == 0xb6) // movzx, movsx
        return 1 + (code[0] & 1);
    if ((code[0] & 0xf0) == 0x40 || code[0] == 0xaf) // cmov, imul
        return operand;
    return code[0] == 0x38 && code[1] >= 0xf8 ? UNBOUNDED : vector_bound(1, code[0], 0);
}

// Segments and sizes, then lock and repeats.
static bool is_prefix(uint8_t byte) {
    return (byte & 0xe7) == 0x26 || (byte & 0xfc) == 0x64 || byte == 0xf0 || (byte & 0xfe) == 0xf2;
}

static size_t access_bound(const uint8_t *code) {
    size_t operand = 4;
    for (; is_prefix(*code); code++)
        operand = *code == OPERAND_PREFIX ? 2 : operand;
    if ((*code & 0xf0) == 0x40)
        operand = *code++ & REX_W ? 8 : operand;
    uint8_t opcode = *code;
    switch (opcode) {
    case ESCAPE:
        return escaped_bound(code + 1, operand);
    case VEX_2:
        return vector_bound(1, code[2], code[1] >> 2 & 1);
    case VEX_3:
        return vector_bound(code[1] & 0x1f, code[3], code[2] >> 2 & 1);
    case EVEX:
        return vector_bound(code[1] & 7, code[4], code[3] >> 5 & 3);
    case 0x63: // movsxd
        return 4;
    case 0xff: // push, call, jmp
        return 8;
    default:
        break;
    }
    // Arithmetic, test, xchg and mov. Their lowest bit is clear for a byte.
    bool is_plain = (opcode < 0x40 && (opcode & 7) < 4) || (opcode >= 0x80 && opcode <= 0x8b) ||
                    (opcode & 0xfe) == 0xc6 || (opcode & 0xfe) == 0xf6;
    if (is_plain)
        return opcode & 1 ? operand : 1;
    return opcode == 0x69 || opcode == 0x6b ? operand : UNBOUNDED; // imul
}

bool is_public_field(const struct fault *fault) {
    const struct table_permit *field = sealed.permits;
    const struct table_permit *end = field + sealed.tables->permit_count;
    for (; field < end && field->fact == PERMIT_FIELD; field++) {
        size_t into = fault->offset - (uint16_t)field->end;
        size_t size = field->end >> 16;
        if (field->start == fault->site && into < size &&
            access_bound((const uint8_t *)fault->calls[0]) <= size - into)
            return true;
    }
    return false;
}
