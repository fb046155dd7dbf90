// The system calls that the runtime makes for itself once the program runs. All pass through one
// instruction, so that `system_filters.c` can exempt them from the program's seccomp filter.
#pragma once

#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>

// glibc 2.35 lacks the name.
#ifndef MADV_DONTNEED_LOCKED
#define MADV_DONTNEED_LOCKED 24
#endif

#pragma GCC visibility push(hidden)

// Takes and returns what `syscall` does.
long kernel_call(long number, ...);
extern const char kernel_call_return[];
// The restorer for a handler that is installed without the C library.
void kernel_signal_return(void);

// The kernel reads whole registers, so every argument is widened, and unused ones are 0.
#define KERNEL(name, ...) KERNEL_WITH(SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define KERNEL_WITH(number, a, b, c, d, e, f, ...)                                                 \
    kernel_call(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))

#pragma GCC visibility pop
