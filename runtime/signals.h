// The program's signal handlers, and how they run without seeing the domains.
#pragma once

#include "mask/mask.h"

#include <signal.h>

typedef void handler_function(int, siginfo_t *, void *);

enum {
    XSAVE_SOFTWARE_BYTES = 464,
    KERNEL_SIGSET_SIZE = 8,
    KERNEL_UCONTEXT_SIZE = offsetof(ucontext_t, uc_sigmask) + KERNEL_SIGSET_SIZE,
};

struct kernel_action {
    handler_function *function;
    unsigned long flags;
    void *restorer;
    unsigned long mask;
};

// As the kernel lays it out. The vector registers follow, where the context points.
struct signal_frame {
    void *restorer;
    char context[KERNEL_UCONTEXT_SIZE];
    siginfo_t info;
};

static inline ucontext_t *context_of(struct signal_frame *frame) {
    return (ucontext_t *)frame->context;
}

// Without keys: the level that the thread holds once the handler returns. The kernel ignores it.
#define HELD_IN(context) ((context)->uc_mcontext.__reserved1[0])

// Lies on the handler's stack while a signal interrupts a domain. A gate that closes the domain for
// a call makes one too, which ends after `lowest`.
struct interruption {
    struct interruption *earlier;
    struct position position;  // The thread's, as the handler starts.
    struct gate_frame *caller; // The thread's, before the signal.
    uintptr_t lowest;          // The handler's stack reaches from here up to this structure.
    siginfo_t info;
    ucontext_t context; // Shows the gate's caller in place of the library's registers.
};

// Meanwhile this lies on the protected stack that was interrupted.
struct suspension {
    struct crossing crossing;
    uintptr_t diverted_return;
    uintptr_t *site_frame;
    uint8_t level;
    uint8_t verdict;
    struct mask_suspension masks[IS_MASKED];
};

// handlers.c
void handlers_start(void);
void handlers_adopt(int number);
handler_function *handler_for(int number);
void handler_starts(int number);
bool handler_gets_info(int number);
unsigned long handler_mask(int number); // What the program wants blocked while the handler runs.

// masks.c. Sets whether this thread is told that SIGSEGV is blocked, and returns whether it was.
bool masks_hide(bool hidden);

// signal_entry.S, and what it calls in signals.c.
handler_function signal_entry, default_signal_entry;
void signal_outside(struct signal_frame *frame, int number, bool has_handler);
struct signal_frame *signal_move_frame(struct signal_frame *frame);
struct gate_frame *signal_suspend(struct suspension *suspension);
void signal_leave_domain(struct interruption *interruption, struct signal_frame *frame, int number);
void signal_run_handler(struct interruption *interruption, int number, bool has_handler);
void signal_return_to_domain(struct interruption *interruption, struct signal_frame *frame);
void signal_resume(struct suspension *suspension);

// faults.c. Returns whether the signal was the runtime's own business. Both keys are open.
bool faults_mend(struct signal_frame *frame, int number);
