// Where the rest of the runtime calls on the sandbox. Only the builds with `sandbox/` define these.
#pragma once

#include "../signals.h"

#include <setjmp.h>

#pragma GCC visibility push(hidden)

#ifdef DEFINES_SANDBOX
#define HOOK
#else
#define HOOK __attribute__((weak))
#endif

typedef void dispatcher(int number, siginfo_t *info, ucontext_t *context, bool has_handler);
typedef void jumper(struct __jmp_buf_tag *buffer, int value);

HOOK void sandbox_start(void);
HOOK void sandbox_link(unsigned image, struct links *links);

// Returns whether the signal was the sandbox's own business, or must wait for a crossing to end.
HOOK bool sandbox_mend(struct signal_frame *frame, int number);
HOOK void sandbox_end_step(void);
// Runs a handler with the program's rights, wherever its signal arrived.
HOOK void sandbox_dispatch(dispatcher *dispatch, int number, struct signal_frame *frame,
                           bool has_handler);

// Calls `jump` on the side where the target lies, having given up the calls that it skips.
HOOK _Noreturn void sandbox_jump(void (*jump)(jumper *, struct __jmp_buf_tag *, int), jumper *real,
                                 struct __jmp_buf_tag *buffer, int value, uintptr_t stack,
                                 uintptr_t instruction);

#pragma GCC visibility pop
