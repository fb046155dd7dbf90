// Holds a signal back while an instruction is half done. The thread goes on by single steps, with
// other signals blocked, and the trap at the next boundary is then made to stand for the signal.
// Sending it again instead would change the order of queued signals, and miss a one-shot handler.
#include "../signals.h"
#include "mask.h"

enum { TRAP_FLAG = 0x100 };

// The registers in which `signal_entry` keeps what it has learnt of a signal.
struct arrival {
    long number;
    long has_handler;
    void *alternate_stack;
};

static __thread struct held {
    struct arrival arrival; // Its number is 0 if none is held.
    unsigned long mask;
    siginfo_t info;
} held;

#define BIT(number) (1UL << ((number)-1))

static const unsigned long faults =
    BIT(SIGSEGV) | BIT(SIGBUS) | BIT(SIGFPE) | BIT(SIGILL) | BIT(SIGTRAP) | BIT(SIGSYS);

static bool can_wait(const struct signal_frame *frame, int number) {
    return !(faults & BIT(number)) || (handler_gets_info(number) && frame->info.si_code <= 0);
}

// A system call that is to be restarted may never return.
static bool must_go_on(const ucontext_t *context) {
    const uint8_t *next = (const uint8_t *)context->uc_mcontext.gregs[REG_RIP];
    return mask_is_half_done((uintptr_t)next) && !(next[0] == 0x0f && next[1] == 0x05);
}

static void hold(struct signal_frame *frame, const struct arrival *arrival) {
    int number = (int)arrival->number;
    ucontext_t *context = context_of(frame);
    held = (struct held){*arrival, context->uc_sigmask.__val[0], {.si_signo = number}};
    if (handler_gets_info(number))
        held.info = frame->info;
    context->uc_sigmask.__val[0] = ~faults;
    context->uc_mcontext.gregs[REG_EFL] |= TRAP_FLAG;
    // The kernel ends a process that ignores a trap.
    struct sigaction action;
    if (sigaction(SIGTRAP, NULL, &action) == 0 && action.sa_handler == SIG_IGN)
        sigaction(SIGTRAP, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
}

// `was_mended` says that the signal was the runtime's own business, and so does the result.
bool mask_hold_signal(struct signal_frame *frame, struct arrival *arrival, bool was_mended) {
    ucontext_t *context = context_of(frame);
    greg_t *flags = &context->uc_mcontext.gregs[REG_EFL];
    if (!held.arrival.number) {
        if (was_mended || !can_wait(frame, (int)arrival->number) || !must_go_on(context))
            return was_mended;
        hold(frame, arrival);
        return true;
    }
    // A fault on the way may have started a step of its own.
    if (was_mended && *flags & TRAP_FLAG)
        return true;
    bool has_stepped =
        was_mended || (arrival->number == SIGTRAP && frame->info.si_code == TRAP_TRACE);
    if (has_stepped && must_go_on(context)) {
        *flags |= TRAP_FLAG;
        return true;
    }
    *flags &= ~TRAP_FLAG;
    context->uc_sigmask.__val[0] = held.mask;
    if (has_stepped) {
        *arrival = held.arrival;
        frame->info = held.info;
    } else {
        // A fault of the program's cannot wait, so this one comes again later.
        KERNEL(rt_tgsigqueueinfo, KERNEL(getpid, 0), KERNEL(gettid, 0), held.arrival.number,
               &held.info);
    }
    held.arrival.number = 0;
    return false;
}
