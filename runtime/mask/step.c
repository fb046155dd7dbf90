// Lets the processor run one instruction on masked memory. Its operand is unmasked where it lies,
// with other threads locked out, and a register of its address is moved to the data share.
#include "instruction.h"

enum { WORD = sizeof(uint64_t) };

static __thread struct {
    uintptr_t alias; // 0 between steps.
    size_t size;
    uint64_t kept_plain; // A bit for each word.
    unsigned moved;      // The register's place in a context.
    greg_t before, during;
} step;

// How an instruction uses the register that ModRM names.
enum use { NOT_GENERAL, OVERWRITTEN, READ };

// clang-format off
static enum use use_of_reg(const struct instruction *instruction) {
    bool is_legacy = instruction->encoding == LEGACY;
    enum use result = instruction->width == 2 ? READ : OVERWRITTEN;
    switch (instruction->opcode) {
    case 0x69: case 0x6b: case 0x12c: case 0x12d: case 0x1b8: case 0x2f2: case 0x2f5: case 0x2f7:
    case 0x3f0:
        return result;
    case 0x140 ... 0x14f: case 0x1bc: case 0x1bd: // These may leave all of it as it was.
        return instruction->is_wide || instruction->prefix == PREFIX_F3 ? result : READ;
    case 0x2f0:
        return instruction->prefix == PREFIX_F2 ? READ : result;
    case 0x2f6:
        return is_legacy ? READ : result;
    case 0x1a3 ... 0x1a5: case 0x1ab ... 0x1ad: case 0x1af: case 0x1b3: case 0x1bb: case 0x2f1:
        return READ;
    default:
        return NOT_GENERAL;
    }
}

// A bit for each general register that is read other than for the address.
static unsigned registers_read(const struct instruction *instruction) {
    unsigned read = use_of_reg(instruction) == READ ? 1U << instruction->reg : 0;
    bool is_vex = instruction->encoding == VEX;
    switch (instruction->opcode) {
    case 0xd2: case 0xd3: case 0x1a5: case 0x1ad:
        return read | 1U << RCX;
    case 0xf6: case 0xf7:
        return 1U << RAX | (instruction->reg % 8 >= 6 && instruction->size > 1 ? 1U << RDX : 0);
    case 0x360: case 0x361:
        return 1U << RAX | 1U << RDX;
    case 0x1c7:
        return 1U << RAX | 1U << RCX | 1U << RDX | 1U << RBX;
    case 0x2f2: case 0x2f5: case 0x2f7:
        return 1U << instruction->other;
    case 0x2f6:
        return is_vex ? 1U << RDX : read;
    default:
        return read;
    }
}
// clang-format on

// A 16-bit product changes only part of rdx, and the stack pointer says where the trap's frame
// goes.
static bool can_move(const struct instruction *instruction, unsigned number) {
    bool is_partly_written = number == RDX && instruction->opcode == 0xf7 && instruction->size == 2;
    return number != NO_REGISTER && number != RSP && instruction->base != instruction->index &&
           !is_partly_written && !(registers_read(instruction) >> number & 1);
}

// Such an operand may take in a lock, which has no mask and must get none.
static bool may_skip_bytes(const struct instruction *instruction) {
    return instruction->has_opmask || (instruction->opcode | 1) == 0x22f ||
           (instruction->opcode == 0x28e && instruction->encoding == VEX);
}

const char *step_prepare(const struct instruction *instruction, uintptr_t alias, bool writes) {
    unsigned number = instruction->base;
    if (!can_move(instruction, number) && instruction->scale == 1)
        number = instruction->index;
    if (!can_move(instruction, number))
        return "no register serves only for its address";
    greg_t *moved = general_register(instruction, number);
    step.alias = alias;
    step.size = instruction->size;
    step.moved = moved - instruction->context->uc_mcontext.gregs;
    step.before = *moved;
    step.during = *moved = (greg_t)(*moved + alias + MASK_BASE - instruction->address);
    mask_lock(alias, step.size);
    uint64_t were_plain = mask_fold(alias, step.size);
    step.kept_plain = writes && !may_skip_bytes(instruction) ? 0 : were_plain;
    return NULL;
}

void mask_step_end(struct signal_frame *frame) {
    if (!step.alias)
        return;
    uintptr_t word = step.alias / WORD * WORD;
    for (unsigned i = 0; word < step.alias + step.size; i++, word += WORD)
        if (!(step.kept_plain >> i & 1))
            mask_refresh(word);
    mask_unlock(step.alias, step.size);
    greg_t *moved = &context_of(frame)->uc_mcontext.gregs[step.moved];
    if (*moved == step.during)
        *moved = step.before;
    step.alias = 0;
}
