// What the files of `--lockdown` share. `docs/lockdown.md` lists the ways that they close.
#pragma once

#include "hooks.h"

#pragma GCC visibility push(hidden)

// The protected heaps and stacks lie in this window, which is the same in every process because a
// filter outlives `exec`. The kernel puts nothing here unasked, in any of its layouts.
#define WINDOW_START ((uintptr_t)4 << 44)
#define WINDOW_END ((uintptr_t)5 << 44)

#define LOCKDOWN_KERNEL "5.19"

// start.c
_Noreturn void cannot_lock_down(const char *step);
// Makes a call that restricts the process, and gives up gaining privileges if the kernel insists.
long restrict_with(long number, long first, long second, const void *third);

// filter.c
void filter_install(void);

// proc.c
void proc_close(void);

// code.c
void code_watch(void);
// Takes and returns what the system call does.
long code_map(void *hint, size_t size, long protection, long flags, long file, long offset);

// mmap.S
void checked_mmap(void);

#pragma GCC visibility pop
