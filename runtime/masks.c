// Keeps SIGSEGV deliverable. Many threads block every signal, and the kernel would then kill the
// process for a fault that the runtime means to admit, log or name.
#include "signals.h"

#include <errno.h>

// The program is told that it is blocked.
static __thread bool is_hidden;

bool masks_hide(bool hidden) {
    bool before = is_hidden;
    is_hidden = hidden;
    return before;
}

EXPORT int pthread_sigmask(int how, const sigset_t *set, sigset_t *old) {
    bool was_hidden = is_hidden;
    bool names_it = set && sigismember(set, SIGSEGV);
    sigset_t without;
    if (names_it && how != SIG_UNBLOCK) {
        without = *set;
        sigdelset(&without, SIGSEGV);
        set = &without;
    }
    int error = NEXT(pthread_sigmask)(how, set, old);
    if (error)
        return error;
    if (old && was_hidden)
        sigaddset(old, SIGSEGV);
    if (names_it || (set && how == SIG_SETMASK))
        is_hidden = names_it && how != SIG_UNBLOCK;
    return 0;
}

EXPORT int sigprocmask(int how, const sigset_t *set, sigset_t *old) {
    int error = pthread_sigmask(how, set, old);
    if (error)
        errno = error;
    return error ? -1 : 0;
}
