// Carries out moves and arithmetic between general registers and masked memory.
#include "instruction.h"

enum { OVERFLOW_BIT = 11, ARITHMETIC_FLAGS = 0x8d5 };

// The first eight are numbered as in opcodes.
enum operation { ADD, OR, ADC, SBB, AND, SUB, XOR, CMP, TEST, INC, DEC, NOT, NEG };

#define RUN(text)                                                                                  \
    __asm__("btl $0, %k[before]\n" text "\nlahf\nseto %%al"                                        \
            : [left] "+r"(left), "=&a"(flags)                                                      \
            : [right] "r"(right), [before] "r"(*saved)                                             \
            : "cc")
#define BINARY(name, size) name " %" size "[right], %" size "[left]"
#define UNARY(name, size) name " %" size "[left]"
#define OPERATION(number, form, name)                                                              \
    case number:                                                                                   \
        if (instruction->size == 1)                                                                \
            RUN(form(name, "b"));                                                                  \
        else if (instruction->size == 2)                                                           \
            RUN(form(name, "w"));                                                                  \
        else if (instruction->size == 4)                                                           \
            RUN(form(name, "k"));                                                                  \
        else                                                                                       \
            RUN(form(name, "q"));                                                                  \
        break

// The processor works out the flags.
static uint64_t operate(const struct instruction *instruction, enum operation operation,
                        uint64_t left, uint64_t right) {
    greg_t *saved = &instruction->context->uc_mcontext.gregs[REG_EFL];
    uint16_t flags;
    switch (operation) {
        OPERATION(ADD, BINARY, "add");
        OPERATION(OR, BINARY, "or");
        OPERATION(ADC, BINARY, "adc");
        OPERATION(SBB, BINARY, "sbb");
        OPERATION(AND, BINARY, "and");
        OPERATION(SUB, BINARY, "sub");
        OPERATION(XOR, BINARY, "xor");
        OPERATION(CMP, BINARY, "cmp");
        OPERATION(TEST, BINARY, "test");
        OPERATION(INC, UNARY, "inc");
        OPERATION(DEC, UNARY, "dec");
        OPERATION(NEG, UNARY, "neg");
    default:
        return ~left;
    }
    *saved &= ~ARITHMETIC_FLAGS;
    *saved |= (flags >> 8 | (flags & 1) << OVERFLOW_BIT) & ARITHMETIC_FLAGS;
    return left;
}

void emulate_comparison(const struct instruction *instruction, uint64_t left, uint64_t right) {
    operate(instruction, CMP, left, right);
}

// Without REX, the bytes that are numbered from 4 are ah, ch, dh and bh.
static bool is_high_byte(const struct instruction *instruction, unsigned number, size_t size) {
    return size == 1 && !instruction->has_rex && number >= RSP;
}

static uint64_t register_operand(const struct instruction *instruction) {
    unsigned number = instruction->reg;
    return is_high_byte(instruction, number, instruction->size)
               ? (uint64_t)*general_register(instruction, number - RSP) >> 8
               : (uint64_t)*general_register(instruction, number);
}

void emulate_result(const struct instruction *instruction, unsigned number, size_t size,
                    uint64_t value) {
    unsigned shift = is_high_byte(instruction, number, size) ? 8 : 0;
    greg_t *whole = general_register(instruction, shift ? number - RSP : number);
    uint64_t written = ~0UL >> (64 - 8 * size) << shift;
    *whole = (greg_t)((size < 4 ? *whole & ~written : 0) | (value << shift & written));
}

// The instruction at work on its operand.
struct access {
    const struct instruction *instruction;
    uintptr_t alias;
};

static uint64_t reach(struct access access, unsigned link, uint64_t value) {
    return mask_access(link, access.alias, access.instruction->size, value);
}

static uint64_t load(struct access access) {
    return reach(access, MASK_LINK_LOAD, 0);
}

// As if it were locked, which costs nothing more.
static void modify(struct access access, enum operation operation, uint64_t right) {
    bool only_reads = operation == CMP || operation == TEST;
    uint64_t old = reach(access, only_reads ? MASK_LINK_LOAD : MASK_LINK_ACQUIRE, 0);
    uint64_t new = operate(access.instruction, operation, old, right);
    if (!only_reads)
        reach(access, MASK_LINK_RELEASE, new);
}

static void combine(struct access access) {
    const struct instruction *instruction = access.instruction;
    enum operation operation = instruction->opcode >> 3;
    if (!(instruction->opcode & 2)) {
        modify(access, operation, register_operand(instruction));
        return;
    }
    uint64_t result = operate(instruction, operation, register_operand(instruction), load(access));
    if (operation != CMP)
        emulate_result(instruction, instruction->reg, instruction->size, result);
}

static void exchange(struct access access, bool adds) {
    const struct instruction *instruction = access.instruction;
    uint64_t given = register_operand(instruction);
    uint64_t old = reach(access, MASK_LINK_ACQUIRE, 0);
    reach(access, MASK_LINK_RELEASE, adds ? operate(instruction, ADD, old, given) : given);
    emulate_result(instruction, instruction->reg, instruction->size, old);
}

static void exchange_if_equal(struct access access) {
    const struct instruction *instruction = access.instruction;
    uint64_t expected = *general_register(instruction, RAX);
    uint64_t old = reach(access, MASK_LINK_ACQUIRE, 0);
    bool is_equal = !sign_extended(old ^ expected, instruction->size);
    reach(access, MASK_LINK_RELEASE, is_equal ? register_operand(instruction) : old);
    operate(instruction, CMP, expected, old);
    if (!is_equal)
        emulate_result(instruction, RAX, instruction->size, old);
}

static void push(const struct instruction *instruction, uint64_t value) {
    greg_t *stack = general_register(instruction, RSP);
    *stack -= sizeof value;
    *(uint64_t *)*stack = value;
}

// `call` and `jmp`. A single step would reach their target with the base register changed.
static void branch(struct access access, bool calls) {
    greg_t *next = instruction_pointer(access.instruction);
    if (calls)
        push(access.instruction, *next + access.instruction->length);
    *next = (greg_t)(load(access) - access.instruction->length);
}

static bool run_group(struct access access) {
    const struct instruction *instruction = access.instruction;
    unsigned group = instruction->reg % 8;
    if (instruction->opcode < 0xfe) {
        if (group < 4)
            modify(access, group < 2 ? TEST : NOT + group - 2, instruction->immediate);
        return group < 4;
    }
    if (group < 2)
        modify(access, INC + group, 0);
    else if (instruction->size != sizeof(uint64_t))
        return false;
    else if (group == 6)
        push(instruction, load(access));
    else
        branch(access, group == 2);
    return true;
}

static bool run(struct access access) {
    const struct instruction *instruction = access.instruction;
    size_t size = instruction->size;
    // clang-format off
    switch (instruction->opcode) {
    case 0x00 ... 0x3f:
        combine(access);
        return true;
    case 0x80 ... 0x83:
        modify(access, instruction->reg % 8, instruction->immediate);
        return true;
    case 0x84: case 0x85:
        modify(access, TEST, register_operand(instruction));
        return true;
    case 0x86: case 0x87: case 0x1c0: case 0x1c1:
        exchange(access, instruction->opcode >= 0x1c0);
        return true;
    case 0x1b0: case 0x1b1:
        exchange_if_equal(access);
        return true;
    case 0x88: case 0x89: case 0x1c3:
        reach(access, MASK_LINK_STORE, register_operand(instruction));
        return true;
    case 0xc6: case 0xc7:
        reach(access, MASK_LINK_STORE, instruction->immediate);
        return true;
    case 0x8a: case 0x8b:
        emulate_result(instruction, instruction->reg, size, load(access));
        return true;
    case 0x1b6: case 0x1b7:
        emulate_result(instruction, instruction->reg, instruction->width, load(access));
        return true;
    case 0x63: case 0x1be: case 0x1bf:
        emulate_result(instruction, instruction->reg, instruction->width,
                       sign_extended(load(access), size));
        return true;
    case 0xf6: case 0xf7: case 0xfe: case 0xff:
        return run_group(access);
    default:
        return false;
    }
    // clang-format on
}

bool emulate_general(const struct instruction *instruction, uintptr_t alias) {
    if (instruction->encoding != LEGACY || !run((struct access){instruction, alias}))
        return false;
    *instruction_pointer(instruction) += instruction->length;
    return true;
}
