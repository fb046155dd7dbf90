#include "signals.h"

#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    KERNEL_SIGSET_SIZE = 8,
    KERNEL_UCONTEXT_SIZE = offsetof(ucontext_t, uc_sigmask) + KERNEL_SIGSET_SIZE,
    XSAVE_ALIGNMENT = 64,
    XSAVE_SOFTWARE_BYTES = 464,
    XSAVE_HEADER = 512,
    XSAVE_PKRU_BIT = 9,
    FAULT_WAS_WRITE = 2,
};

// As the kernel lays it out. The vector registers follow, where the context points.
struct signal_frame {
    void *restorer;
    char context[KERNEL_UCONTEXT_SIZE];
    siginfo_t info;
};

_Static_assert(sizeof(struct interruption) <= INTERRUPTION_SIZE, "layout.h");
_Static_assert(offsetof(ucontext_t, uc_mcontext.gregs[REG_RSP]) == UCONTEXT_RSP, "layout.h");

static ucontext_t *context_of(struct signal_frame *frame) {
    return (ucontext_t *)frame->context;
}

static bool is_key_fault(int number, const siginfo_t *info) {
    return number == SIGSEGV && info->si_code == SEGV_PKUERR && (int)info->si_pkey == sealed.key;
}

static void take_default_action(int number, const siginfo_t *info) {
    const unsigned long default_action[4] = {0};
    syscall(SYS_rt_sigaction, number, default_action, NULL, KERNEL_SIGSET_SIZE);
    // A fault happens again on return; a signal that was sent does not.
    if (info->si_code <= 0 || info->si_code == SI_KERNEL)
        raise(number);
}

static void dispatch(int number, siginfo_t *info, ucontext_t *context, bool has_handler) {
    if (!has_handler) {
        take_default_action(number, info);
        return;
    }
    unsigned long mask = context->uc_sigmask.__val[0] | handler_mask(number);
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &mask, NULL, KERNEL_SIGSET_SIZE);
    handler_for(number)(number, info, context);
}

void signal_outside(int number, siginfo_t *info, ucontext_t *context, bool has_handler) {
    const greg_t *registers = context->uc_mcontext.gregs;
    if (is_key_fault(number, info))
        stop_for_violation(registers[REG_RIP], (uintptr_t)info->si_addr,
                           registers[REG_ERR] & FAULT_WAS_WRITE);
    // A gate may have set this and not yet switched stacks.
    struct gate_frame *caller = thread.caller;
    dispatch(number, info, context, has_handler);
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

// Returns whether the fault was the runtime's to mend.
static bool mend_fault(int number, struct signal_frame *frame) {
    mcontext_t *machine = &context_of(frame)->uc_mcontext;
    if (number != SIGSEGV || frame->info.si_code <= 0)
        return false;
    if (is_key_fault(number, &frame->info)) {
        // A handler that was installed by a raw system call is running on the protected stack.
        char *vectors = (char *)machine->fpregs;
        *(uint32_t *)(vectors + sealed.pkru_offset) &= sealed.other_bits;
        *(uint64_t *)(vectors + XSAVE_HEADER) |= 1U << XSAVE_PKRU_BIT;
        return true;
    }
    if (is_within(gate_copy_start, gate_copy_end - gate_copy_start, machine->gregs[REG_RIP]) &&
        !is_on_protected_stack((uintptr_t)frame->info.si_addr)) {
        machine->gregs[REG_RIP] = (greg_t)gate_copy_end;
        return true;
    }
    return false;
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

bool signal_leave_domain(struct interruption *interruption, struct signal_frame *frame, char *top,
                         int number) {
    const ucontext_t *real = context_of(frame);
    const stack_t *alternate = &real->uc_stack;
    bool on_alternate = is_within(alternate->ss_sp, alternate->ss_size, (uintptr_t)interruption);
    // The kernel saw the protected stack, took the alternate one for unused, and wrote over it.
    if (on_alternate && is_within(alternate->ss_sp, alternate->ss_size, (uintptr_t)thread.caller))
        stop_running("a signal overwrote the alternate stack of a handler that had called into "
                     "domain '%s'; block other signals in that handler, or use SS_AUTODISARM",
                     sealed.tables->domain);
    if (mend_fault(number, frame))
        return false;
    *interruption = (struct interruption){.earlier = thread.interruption,
                                          .top = top,
                                          .caller = thread.caller,
                                          .lowest = on_alternate ? (uintptr_t)alternate->ss_sp : 0};
    // Without SA_SIGINFO the kernel leaves old stack contents in that part of the frame.
    if (handler_gets_info(number))
        interruption->info = frame->info;
    interruption->context.uc_stack = *alternate;
    memcpy(&interruption->context.uc_sigmask, &real->uc_sigmask, KERNEL_SIGSET_SIZE);
    show_caller(&interruption->context, thread.caller);
    thread.interruption = interruption;
    return true;
}

void signal_run_handler(struct interruption *interruption, int number, bool has_handler) {
    dispatch(number, &interruption->info, &interruption->context, has_handler);
}

void signal_resume_domain(struct interruption *interruption, struct signal_frame *frame) {
    thread.interruption = interruption->earlier;
    memcpy(&context_of(frame)->uc_sigmask, &interruption->context.uc_sigmask, KERNEL_SIGSET_SIZE);
}
