#include "signals.h"

#include "lockdown/hooks.h"
#include "permissions.h"
#include "sandbox/hooks.h"

#include <string.h>

enum { XSAVE_ALIGNMENT = 64 };

_Static_assert(sizeof(struct interruption) <= INTERRUPTION_SIZE, "layout.h");
_Static_assert(sizeof(struct suspension) <= SUSPENSION_SIZE, "layout.h");
_Static_assert(offsetof(ucontext_t, uc_mcontext.gregs[REG_RSP]) == UCONTEXT_RSP, "layout.h");
_Static_assert(offsetof(struct signal_frame, context) +
                       offsetof(ucontext_t, uc_mcontext.__reserved1) ==
                   FRAME_HELD,
               "layout.h");
_Static_assert(SIGTRAP == SIGNAL_TRAP && SIGSEGV == SIGNAL_FAULT, "layout.h");

static void take_default_action(int number, const siginfo_t *info) {
    const unsigned long default_action[4] = {0};
    KERNEL(rt_sigaction, number, default_action, NULL, KERNEL_SIGSET_SIZE);
    // A fault happens again on return; a trap, or a signal that was sent, does not.
    if (number != SIGSEGV || info->si_code <= 0 || info->si_code == SI_KERNEL)
        raise(number);
}

static void dispatch(int number, siginfo_t *info, ucontext_t *context, bool has_handler) {
    if (!has_handler) {
        take_default_action(number, info);
        return;
    }
    unsigned long mask = context->uc_sigmask.__val[0] | handler_mask(number);
    // A fault in the handler for faults must still end the process.
    unsigned long hidden = number == SIGSEGV ? 0 : mask & 1UL << (SIGSEGV - 1);
    bool was_hidden = hidden && masks_hide(true);
    mask &= ~hidden;
    handler_starts(number);
    KERNEL(rt_sigprocmask, SIG_SETMASK, &mask, NULL, KERNEL_SIGSET_SIZE);
    handler_for(number)(number, info, context);
    if (hidden)
        masks_hide(was_hidden);
}

void signal_outside(struct signal_frame *frame, int number, bool has_handler) {
    if (sandbox_mend && number != SIGSEGV && sandbox_mend(frame, number))
        return;
    // A gate may have set this and not yet switched stacks.
    struct gate_frame *caller = thread.caller;
    unsigned held = HELD_IN(context_of(frame));
    if (sealed.uses_permissions)
        permissions_hold(LEVEL_OUTSIDE);
    if (sandbox_dispatch)
        sandbox_dispatch(dispatch, number, frame, has_handler);
    else if (lockdown_dispatch)
        lockdown_dispatch(dispatch, number, frame, has_handler);
    else
        dispatch(number, &frame->info, context_of(frame), has_handler);
    if (sealed.uses_permissions)
        permissions_hold(held);
    thread.caller = caller;
}

struct signal_frame *signal_move_frame(struct signal_frame *frame) {
    const mcontext_t *machine = &context_of(frame)->uc_mcontext;
    char *vectors = (char *)machine->fpregs;
    const struct _fpx_sw_bytes *sizes = (const void *)(vectors + XSAVE_SOFTWARE_BYTES);
    size_t size = vectors + sizes->extended_size - (char *)frame;
    uintptr_t below = machine->gregs[REG_RSP] - RED_ZONE - size - XSAVE_ALIGNMENT;
    char *moved = (char *)(below - below % XSAVE_ALIGNMENT + (uintptr_t)frame % XSAVE_ALIGNMENT);
    // A string move keeps the bytes out of the vector registers.
    void *to = moved;
    const void *from = frame;
    size_t left = size;
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(left) : : "memory");
    context_of((struct signal_frame *)moved)->uc_mcontext.fpregs =
        (void *)(moved + (vectors - (char *)frame));
    explicit_bzero(frame, size);
    return (struct signal_frame *)moved;
}

// A handler's own calls into the domains go below what the signal interrupted.
struct gate_frame *signal_suspend(struct suspension *suspension) {
    char **top = &thread.position.tops[thread_stack_at(suspension)];
    *suspension = (struct suspension){.crossing = {thread.position.crossing, *top},
                                      .diverted_return = thread.diverted_return,
                                      .site_frame = thread.site_frame,
                                      .level = thread.level,
                                      .verdict = thread.verdict};
    *top = (char *)suspension;
    thread.position.crossing = &suspension->crossing;
    thread.level = LEVEL_OUTSIDE;
    if (IS_MASKED)
        mask_suspend(suspension->masks);
    return thread.caller;
}

void signal_resume(struct suspension *suspension) {
    if (IS_MASKED)
        mask_resume(suspension->masks);
    thread.position.crossing = suspension->crossing.earlier;
    thread.position.tops[thread_stack_at(suspension)] = suspension->crossing.top;
    thread.diverted_return = suspension->diverted_return;
    thread.site_frame = suspension->site_frame;
    thread.verdict = suspension->verdict;
    thread.level = suspension->level;
}

static void show_caller(ucontext_t *context, const struct gate_frame *caller) {
    greg_t *registers = context->uc_mcontext.gregs;
    registers[REG_RIP] = (greg_t)caller->return_address;
    registers[REG_RSP] = (greg_t)(caller + 1);
    registers[REG_RBP] = (greg_t)caller->rbp;
    registers[REG_RBX] = (greg_t)caller->rbx;
    registers[REG_R12] = (greg_t)caller->r12;
    registers[REG_R13] = (greg_t)caller->r13;
    registers[REG_R14] = (greg_t)caller->r14;
    registers[REG_R15] = (greg_t)caller->r15;
    context->uc_mcontext.fpregs = &context->__fpregs_mem;
}

void signal_leave_domain(struct interruption *interruption, struct signal_frame *frame,
                         int number) {
    const ucontext_t *real = context_of(frame);
    const stack_t *alternate = &real->uc_stack;
    bool on_alternate = is_within(alternate->ss_sp, alternate->ss_size, (uintptr_t)interruption);
    // The kernel saw the protected stack, took the alternate one for unused, and wrote over it.
    if (on_alternate && is_within(alternate->ss_sp, alternate->ss_size, (uintptr_t)thread.caller))
        stop_running("a signal overwrote the alternate stack of a handler that had called into "
                     "domain '%s'; block other signals in that handler, or use SS_AUTODISARM",
                     sealed.tables->domain);
    *interruption = (struct interruption){.earlier = thread.interruption,
                                          .position = thread.position,
                                          .caller = thread.caller,
                                          .lowest = on_alternate ? (uintptr_t)alternate->ss_sp : 0};
    // Without SA_SIGINFO the kernel leaves old stack contents in that part of the frame.
    if (handler_gets_info(number))
        interruption->info = frame->info;
    interruption->context.uc_stack = *alternate;
    memcpy(&interruption->context.uc_sigmask, &real->uc_sigmask, KERNEL_SIGSET_SIZE);
    show_caller(&interruption->context, thread.caller);
    thread.interruption = interruption;
}

void signal_run_handler(struct interruption *interruption, int number, bool has_handler) {
    dispatch(number, &interruption->info, &interruption->context, has_handler);
}

void signal_return_to_domain(struct interruption *interruption, struct signal_frame *frame) {
    thread.interruption = interruption->earlier;
    // Until this is restored, a second signal would run its handler below a stale caller.
    thread.caller = interruption->caller;
    memcpy(&context_of(frame)->uc_sigmask, &interruption->context.uc_sigmask, KERNEL_SIGSET_SIZE);
}
