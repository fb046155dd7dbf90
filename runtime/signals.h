// The program's signal handlers, and how they run without seeing the domain.
#pragma once

#include "runtime.h"

#include <signal.h>

typedef void handler_function(int, siginfo_t *, void *);

// Lies on the handler's stack while a signal interrupts the domain.
struct interruption {
    siginfo_t info;
    ucontext_t context; // Shows the gate's caller in place of the library's registers.
    struct interruption *earlier;
    char *top;                 // The thread's, before the signal.
    struct gate_frame *caller; // Likewise.
    uintptr_t lowest;          // The handler's stack reaches from here up to this structure.
};

// handlers.c
void handlers_start(void);
void handlers_adopt(int number);
handler_function *handler_for(int number);
bool handler_gets_info(int number);
unsigned long handler_mask(int number); // What the program wants blocked while the handler runs.

// signal_entry.S, and what it calls in signals.c.
handler_function signal_entry, default_signal_entry;
struct signal_frame;
void signal_outside(int number, siginfo_t *info, ucontext_t *context, bool has_handler);
struct signal_frame *signal_move_frame(struct signal_frame *frame);
bool signal_leave_domain(struct interruption *interruption, struct signal_frame *frame, char *top,
                         int number);
void signal_run_handler(struct interruption *interruption, int number, bool has_handler);
void signal_resume_domain(struct interruption *interruption, struct signal_frame *frame);
