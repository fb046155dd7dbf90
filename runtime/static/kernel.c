// System calls, and the signals and locks that are made of them.
#include "program.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SIGSET_SIZE = 8 };

// The two signals that glibc keeps for itself.
#define INTERNAL_SIGNALS (3UL << 31)

#define WRAPPER(type, name, parameters, ...)                                                       \
    type name parameters {                                                                         \
        return (type)KERNEL(name, __VA_ARGS__);                                                    \
    }

WRAPPER(void *, mmap, (void *at, size_t size, int access, int flags, int file, off_t offset), at,
        size, access, flags, file, offset)
WRAPPER(int, munmap, (void *at, size_t size), at, size)
WRAPPER(int, mprotect, (void *at, size_t size, int access), at, size, access)
WRAPPER(int, madvise, (void *at, size_t size, int advice), at, size, advice)
WRAPPER(int, mlock2, (const void *at, size_t size, unsigned flags), at, size, flags)
WRAPPER(int, getrlimit, (__rlimit_resource_t kind, struct rlimit *limit), kind, limit)
WRAPPER(ssize_t, getrandom, (void *bytes, size_t size, unsigned flags), bytes, size, flags)
WRAPPER(ssize_t, write, (int file, const void *bytes, size_t size), file, bytes, size)
WRAPPER(int, fstat, (int file, struct stat *status), file, status)
WRAPPER(int, close, (int file), file)

int open(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    long mode = flags & O_CREAT ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    return (int)KERNEL(openat, AT_FDCWD, path, flags, mode);
}

int fcntl(int file, int command, ...) {
    va_list arguments;
    va_start(arguments, command);
    long argument = va_arg(arguments, long);
    va_end(arguments);
    return (int)KERNEL(fcntl, file, command, argument);
}

// Only ever asked for the program's own file, by its link in /proc.
char *realpath(const char *link, char *path) {
    long length = KERNEL(readlink, link, path, PATH_MAX - 1);
    if (length < 0)
        return NULL;
    path[length] = '\0';
    return path;
}

void _exit(int status) {
    for (;;)
        KERNEL(exit_group, status);
}

int sigfillset(sigset_t *set) {
    *set = (sigset_t){{~INTERNAL_SIGNALS}};
    return 0;
}

int sigaddset(sigset_t *set, int number) {
    set->__val[0] |= 1UL << (number - 1);
    return 0;
}

int sigdelset(sigset_t *set, int number) {
    set->__val[0] &= ~(1UL << (number - 1));
    return 0;
}

int sigismember(const sigset_t *set, int number) {
    return (int)(set->__val[0] >> (number - 1) & 1);
}

static int set_mask(int how, const sigset_t *set, sigset_t *old) {
    return KERNEL(rt_sigprocmask, how, set, old, SIGSET_SIZE) ? errno : 0;
}

// Only for SIG_DFL and SIG_IGN, which need no restorer.
static sighandler_t set_disposition(int number, sighandler_t disposition) {
    sighandler_t action[4] = {disposition};
    sighandler_t old[4] = {SIG_ERR};
    KERNEL(rt_sigaction, number, action, old, SIGSET_SIZE);
    return old[0];
}

void *kernel_function(const char *name) {
    return !strcmp(name, "signal")            ? (void *)set_disposition
           : !strcmp(name, "pthread_sigmask") ? (void *)set_mask
                                              : NULL;
}

int raise(int number) {
    return (int)KERNEL(tgkill, KERNEL(getpid, 0), KERNEL(gettid, 0), number);
}

void abort(void) {
    set_mask(SIG_UNBLOCK, &(sigset_t){{1UL << (SIGABRT - 1)}}, NULL);
    raise(SIGABRT);
    set_disposition(SIGABRT, SIG_DFL);
    raise(SIGABRT);
    __builtin_trap();
}

enum { FREE, HELD, CONTENDED };

static void futex(int *word, long operation, long value) {
    int error = errno;
    KERNEL(futex, word, operation, value, NULL);
    errno = error;
}

int pthread_mutex_lock(pthread_mutex_t *mutex) {
    int *word = &mutex->__data.__lock;
    int seen = FREE;
    if (!__atomic_compare_exchange_n(word, &seen, HELD, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
        while (__atomic_exchange_n(word, CONTENDED, __ATOMIC_ACQUIRE) != FREE)
            futex(word, FUTEX_WAIT_PRIVATE, CONTENDED);
    return 0;
}

int pthread_mutex_unlock(pthread_mutex_t *mutex) {
    if (__atomic_exchange_n(&mutex->__data.__lock, FREE, __ATOMIC_RELEASE) == CONTENDED)
        futex(&mutex->__data.__lock, FUTEX_WAKE_PRIVATE, 1);
    return 0;
}

// Only libgcc calls this, in a signal handler, to fill a table with constants. That may be done
// twice, and must not wait.
int pthread_once(pthread_once_t *is_done, void (*function)(void)) {
    if (!__atomic_load_n(is_done, __ATOMIC_ACQUIRE))
        function();
    __atomic_store_n(is_done, true, __ATOMIC_RELEASE);
    return 0;
}
