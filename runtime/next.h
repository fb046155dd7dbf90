// The C library's definitions of the functions that the runtime stands in front of.
#pragma once

// clang-format off
#define INTERPOSED(X)                                                                              \
    X(free) X(realloc) X(malloc_usable_size) X(fclose) X(pthread_create) X(thrd_create)            \
    X(sigaction) X(signal) X(bsd_signal) X(ssignal) X(sysv_signal) X(__sysv_signal) X(sigset)      \
    X(longjmp) X(_longjmp) X(siglongjmp) X(__longjmp_chk) X(pthread_sigmask) X(dlopen)           \
    X(execv) X(execvp) X(execve) X(execvpe) X(fexecve) X(execveat)
// clang-format on

#define NEXT_INDEX(name) NEXT_##name,
enum next_index { INTERPOSED(NEXT_INDEX) NEXT_COUNT };

extern void *next_functions[NEXT_COUNT] __attribute__((visibility("hidden")));

// Start-up finds them all, since a signal handler could not. Other libraries' constructors may
// need one before that.
void *next_find(enum next_index index);

#define NEXT(name)                                                                                 \
    ((__typeof__(&(name)))(next_functions[NEXT_##name] ? next_functions[NEXT_##name]               \
                                                       : next_find(NEXT_##name)))
