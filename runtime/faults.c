// Decides what happens after a fault: the runtime mends it, admits it, logs it or stops.
#include "faults.h"

#include "heap.h"
#include "own.h"
#include "permissions.h"
#include "sandbox/hooks.h"

#include <errno.h>

enum {
    XSAVE_HEADER = 512,
    XSAVE_PKRU_BIT = 9,
    FAULT_WAS_WRITE = 2,
    TRAP_FLAG = 0x100,
};

// While a logged or admitted access runs again, as a single step with the key open. No other signal
// can come in between, and other threads have their own PKRU.
static __thread struct step {
    bool active;
    uint32_t keys;
    unsigned long mask;
    greg_t instruction;
} step;

uint32_t *faults_saved_pkru(struct signal_frame *frame) {
    char *vectors = (char *)context_of(frame)->uc_mcontext.fpregs;
    uint32_t *pkru = (uint32_t *)(vectors + sealed.pkru_offset);
    uint64_t *components = (uint64_t *)(vectors + XSAVE_HEADER);
    if (!(*components & 1U << XSAVE_PKRU_BIT))
        *pkru = 0;
    *components |= 1U << XSAVE_PKRU_BIT;
    return pkru;
}

static uint32_t saved_keys(struct signal_frame *frame) {
    return sealed.uses_permissions ? HELD_IN(context_of(frame))
                                   : *faults_saved_pkru(frame) & sealed.key_bits;
}

static void set_saved_keys(struct signal_frame *frame, uint32_t keys) {
    if (sealed.uses_permissions)
        HELD_IN(context_of(frame)) = keys;
    else
        *faults_saved_pkru(frame) = (*faults_saved_pkru(frame) & sealed.other_bits) | keys;
}

static uint32_t keys_for(enum domain domain) {
    return domain == LONG_TERM ? sealed.open : sealed.connection;
}

void faults_begin_step(struct signal_frame *frame) {
    ucontext_t *context = context_of(frame);
    greg_t *registers = context->uc_mcontext.gregs;
    unsigned long *mask = &context->uc_sigmask.__val[0];
    step = (struct step){true, saved_keys(frame), *mask, registers[REG_RIP]};
    *mask = ~(1UL << (SIGSEGV - 1) | 1UL << (SIGTRAP - 1));
    registers[REG_EFL] |= TRAP_FLAG;
}

static void start_step(struct signal_frame *frame, enum domain domain) {
    faults_begin_step(frame);
    set_saved_keys(frame, keys_for(domain));
}

// Returns whether the signal was the step's own trap.
static bool end_step(struct signal_frame *frame, int number) {
    ucontext_t *context = context_of(frame);
    greg_t *registers = context->uc_mcontext.gregs;
    bool trapped = number == SIGTRAP && frame->info.si_code == TRAP_TRACE;
    // A string instruction traps after each element.
    if (trapped && registers[REG_RIP] == step.instruction)
        return true;
    step.active = false;
    // An instruction may fault again, on a second page.
    if (sandbox_end_step && number != SIGSEGV)
        sandbox_end_step();
#ifdef MASKED
    mask_step_end(frame);
#endif
    context->uc_sigmask.__val[0] = step.mask;
    registers[REG_EFL] &= ~TRAP_FLAG;
    set_saved_keys(frame, step.keys);
    return trapped;
}

// Returns whether the access is allowed for this one instruction, and not by a key that stays open.
static bool decide(struct signal_frame *frame, enum domain domain, void *address, bool wrote) {
    const greg_t *registers = context_of(frame)->uc_mcontext.gregs;
    struct fault fault = {.domain = domain,
                          .address = (uintptr_t)address,
                          .wrote = wrote,
                          .calls = {registers[REG_RIP]},
                          .call_count = 1};
    bool may_be_admitted = domain == LONG_TERM && thread.level == LEVEL_CONNECTION &&
                           saved_keys(frame) == sealed.connection;
    fault.site = heap_describe(address, &fault.offset, &fault.object_size);
    if (is_public_field(&fault))
        return true;
    // An admission changes a return address, so the calls are listed first.
    if (sealed.log_name)
        violation_find_calls(&fault);
    bool admitted = may_be_admitted && admission_grant(&fault);
    enum admission own = REFUSED;
    if (domain == CONNECTION && thread.level == LEVEL_OUTSIDE && sealed.own->permit_count)
        own = own_admission_grant(fault.calls[0], fault.address);
    if (sealed.log_name)
        violation_log(&fault, admitted || own != REFUSED);
    if (admitted || own == UNTIL_RETURN) {
        // Only a thread with stacks lets go of the domains if it ends in there.
        if (sealed.uses_permissions && !thread.position.tops[CONNECTION])
            thread_first_gate();
        set_saved_keys(frame, keys_for(domain));
        return false;
    }
    if (!sealed.log_name && own != FOR_ONE_STEP)
        violation_stop(&fault);
    return true;
}

bool faults_was_write(struct signal_frame *frame) {
    return context_of(frame)->uc_mcontext.gregs[REG_ERR] & FAULT_WAS_WRITE;
}

#ifdef MASKED
void faults_judge(struct signal_frame *frame, uintptr_t address, bool writes) {
    enum domain domain = mask_domain_of(address);
    if (!mask_keys_open(saved_keys(frame), domain))
        decide(frame, domain, (void *)address, writes);
}

void faults_step(struct signal_frame *frame, uintptr_t address) {
    start_step(frame, mask_domain_of(address));
}
#endif

// The domain whose being closed caused a fault, or DOMAINS.
static enum domain closed_domain(struct signal_frame *frame) {
    if (frame->info.si_code != (sealed.uses_permissions ? SEGV_ACCERR : SEGV_PKUERR))
        return DOMAINS;
    if (sealed.uses_permissions) {
        enum domain domain = permissions_domain_at(frame->info.si_addr);
        return saved_keys(frame) > domain ? DOMAINS : domain;
    }
    int key = (int)frame->info.si_pkey;
    return key == sealed.keys[CONNECTION]  ? CONNECTION
           : key == sealed.keys[LONG_TERM] ? LONG_TERM
                                           : DOMAINS;
}

static bool mend_key_fault(struct signal_frame *frame) {
    enum domain domain = closed_domain(frame);
    if (domain == DOMAINS)
        return false;
    if (IS_MASKED)
        frame->info.si_addr = planes_data_share(frame->info.si_addr);
    void *stack = (void *)context_of(frame)->uc_mcontext.gregs[REG_RSP];
    // A handler that was installed by a raw system call starts on a stack that is closed to it.
    if (!sealed.uses_permissions && is_on_protected_stack((uintptr_t)stack) &&
        saved_keys(frame) & ~sealed.connection)
        set_saved_keys(frame, keys_for(thread_stack_at(stack)));
    else if (decide(frame, domain, frame->info.si_addr, faults_was_write(frame)))
        start_step(frame, domain);
    return true;
}

static bool mend(struct signal_frame *frame, int number) {
    if (step.active && end_step(frame, number))
        return true;
    if (sandbox_mend && sandbox_mend(frame, number))
        return true;
    if (number != SIGSEGV || frame->info.si_code <= 0)
        return false;
#ifdef MASKED
    if (frame->info.si_code != SI_KERNEL && mask_mend(frame, faults_was_write(frame)))
        return true;
#endif
#ifdef KEYED
    if (heap_mend(frame))
        return true;
#endif
    if (mend_key_fault(frame))
        return true;
    greg_t *instruction = &context_of(frame)->uc_mcontext.gregs[REG_RIP];
    if (!is_within(gate_copy_start, gate_copy_end - gate_copy_start, *instruction) ||
        is_on_protected_stack((uintptr_t)frame->info.si_addr))
        return false;
    *instruction = (greg_t)gate_copy_end;
    return true;
}

bool faults_mend(struct signal_frame *frame, int number) {
    int error = errno;
    bool mended = mend(frame, number);
    errno = error;
    return mended;
}
