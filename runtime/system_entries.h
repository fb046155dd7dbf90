// What `system_entries.S` shares with the C.
#pragma once

#include "runtime.h"

#pragma GCC visibility push(hidden)

// As `kernel_call`, but on the program's behalf, and so subject to its filters.
long program_call(long number, ...);

// These stand in for `syscall`.
long filters_call(long number, long first, long second, long third, long fourth, long fifth);
long limits_call(long number, long first, long second, long third, long fourth);

// What to call in place of `dlopen`, and with which first argument.
struct route {
    void *(*open)(const char *path, int flags);
    const char *path;
};
struct route modules_route(const char *path, const void *caller);

#pragma GCC visibility pop
