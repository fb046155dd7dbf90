// Code that knows nothing of masks has faulted on masked memory. If the domains' rules allow the
// access, it is emulated or run as a single step; otherwise the program stops.
#include "../faults.h"
#include "instruction.h"

bool mask_mend(struct signal_frame *frame, bool writes) {
    uintptr_t fault = (uintptr_t)frame->info.si_addr;
    uintptr_t fault_alias = mask_alias_of(fault);
    ucontext_t *context = context_of(frame);
    uintptr_t at = context->uc_mcontext.gregs[REG_RIP];
    if (!fault_alias || fault == at)
        return false;
    mask_thread_ready();
    struct instruction instruction;
    bool is_known = instruction_decode(&instruction, context);
    if (is_known && is_string_form(&instruction)) {
        emulate_string(&instruction, frame);
        return true;
    }
    faults_judge(frame, fault_alias + MASK_BASE, writes);
    if (is_known && is_gather(&instruction)) {
        emulate_gather(&instruction, fault);
        return true;
    }
    if (!is_known || fault - instruction.address >= instruction.size)
        violation_stop_masked(at, "the runtime does not know its form");
    uintptr_t alias = mask_alias_of(instruction.address);
    size_t last = instruction.size - 1;
    if (!alias || mask_alias_of(instruction.address + last) != alias + last)
        violation_stop_masked(at, "only a part of its operand is masked");
    if (emulate_general(&instruction, alias) || emulate_vector(&instruction, alias))
        return true;
    const char *obstacle = step_prepare(&instruction, alias, writes);
    if (obstacle)
        violation_stop_masked(at, obstacle);
    faults_step(frame, alias + MASK_BASE);
    return true;
}
