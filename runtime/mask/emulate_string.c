// Carries out `movs`, `stos`, `lods`, `cmps` and `scas`, of which either side may be masked.
#include "../faults.h"
#include "instruction.h"

enum { MOVS = 0xa4, CMPS = 0xa6, STOS = 0xaa, LODS = 0xac, SCAS = 0xae };
enum { ZERO_FLAG = 0x40, DIRECTION_FLAG = 0x400 };

// Applies the domains' rules to one side, shortens `count` to its page, and returns where it is.
static char *side(const struct instruction *instruction, struct signal_frame *frame,
                  unsigned number, bool writes, size_t *count) {
    uintptr_t address = *general_register(instruction, number);
    bool descends = instruction->context->uc_mcontext.gregs[REG_EFL] & DIRECTION_FLAG;
    size_t room = (descends ? address % PAGE : PAGE - 1 - address % PAGE) / instruction->size + 1;
    *count = *count < room ? *count : room;
    uintptr_t alias = mask_alias_of(address);
    if (!alias && (intptr_t)address < 0)
        violation_stop_masked(*instruction_pointer(instruction), "its other address is not valid");
    // Both keys are open here, so a side that is not masked must not reach beyond what the other
    // may.
    if (alias || mask_domain_of(address) == LONG_TERM)
        faults_judge(frame, alias ? alias + MASK_BASE : address, writes);
    return (char *)(alias ? alias : address);
}

static uint64_t load(const struct instruction *instruction, const char *at) {
    uint64_t value = 0;
    mask_memmove(&value, at, instruction->size);
    return value;
}

// Returns whether a repetition goes on.
static bool run_once(const struct instruction *instruction, const char *source, char *destination) {
    greg_t *accumulator = general_register(instruction, RAX);
    unsigned form = instruction->opcode & ~1U;
    if (form == MOVS || form == STOS) {
        mask_memmove(destination, form == MOVS ? source : (char *)accumulator, instruction->size);
        return true;
    }
    uint64_t value = form == SCAS ? (uint64_t)*accumulator : load(instruction, source);
    if (form == LODS) {
        emulate_result(instruction, RAX, instruction->size, value);
        return true;
    }
    emulate_comparison(instruction, value, load(instruction, destination));
    bool is_equal = instruction->context->uc_mcontext.gregs[REG_EFL] & ZERO_FLAG;
    return is_equal == (instruction->prefix == PREFIX_F3);
}

void emulate_string(const struct instruction *instruction, struct signal_frame *frame) {
    unsigned form = instruction->opcode & ~1U;
    bool repeats = instruction->prefix >= PREFIX_F3;
    greg_t *left = general_register(instruction, RCX);
    size_t count = repeats ? *left : 1;
    bool has_source = form != STOS && form != SCAS, has_destination = form != LODS;
    const char *source = has_source ? side(instruction, frame, RSI, false, &count) : NULL;
    char *destination = has_destination
                            ? side(instruction, frame, RDI, form == MOVS || form == STOS, &count)
                            : NULL;
    ptrdiff_t stride = (ptrdiff_t)instruction->size;
    if (instruction->context->uc_mcontext.gregs[REG_EFL] & DIRECTION_FLAG)
        stride = -stride;
    ptrdiff_t done = 0;
    bool goes_on = true;
    if (form == MOVS && stride > 0 && (size_t)(destination - source) >= count * stride) {
        mask_memmove(destination, source, count * stride);
        done = (ptrdiff_t)count;
    }
    for (; goes_on && (size_t)done < count; done++)
        goes_on = run_once(instruction, source + done * stride, destination + done * stride);
    *general_register(instruction, RSI) += has_source ? done * stride : 0;
    *general_register(instruction, RDI) += has_destination ? done * stride : 0;
    *left -= repeats ? done : 0;
    if (!repeats || !goes_on || !*left)
        *instruction_pointer(instruction) += instruction->length;
}
