// Where the rest of the runtime calls on `--lockdown`. Only the builds with `lockdown/` define
// these.
#pragma once

#include "../signals.h"

#pragma GCC visibility push(hidden)

#ifdef DEFINES_LOCKDOWN
#define LOCKDOWN_HOOK
#else
#define LOCKDOWN_HOOK __attribute__((weak))
#endif

LOCKDOWN_HOOK void lockdown_start(void);

// A random page where a reservation cannot be unmapped or replaced, and such a reservation.
LOCKDOWN_HOOK uintptr_t lockdown_place(void);
LOCKDOWN_HOOK char *lockdown_reserve(size_t size, int flags);

// Runs a program's handler, and undoes what it changes of the rights that its frame restores.
LOCKDOWN_HOOK void lockdown_dispatch(void (*dispatch)(int, siginfo_t *, ucontext_t *, bool),
                                     int number, struct signal_frame *frame, bool has_handler);

#pragma GCC visibility pop
