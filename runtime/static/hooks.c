// Where the shared sources count on the C library to call them back, or call its allocator.
#include "program.h"

#include <errno.h>
#include <gnu/libc-version.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

enum { SIGNAL_CANCEL = 32, MOST_HANDLERS = 4 };

void *malloc(size_t size) {
    return ORIGINAL(malloc)(size);
}

void *calloc(size_t count, size_t size) {
    return ORIGINAL(calloc)(count, size);
}

void *memalign(size_t alignment, size_t size) {
    return ORIGINAL(memalign)(alignment, size);
}

int posix_memalign(void **result, size_t alignment, size_t size) {
    return ORIGINAL(posix_memalign)(result, alignment, size);
}

// Its address tells the runtime which code only works for its callers.
const char *gnu_get_libc_version(void) {
    return "";
}

// The hook lies below the public function, so it also sees the C library's own handlers. The one
// that cancels a thread must run where the signal arrived, since it unwinds from there.
EXPORT int harden_sigaction(int number, const struct sigaction *action, struct sigaction *old) {
    return (number == SIGNAL_CANCEL ? NEXT(sigaction) : sigaction)(number, action, old);
}

// Both lists grow only during start-up.
static struct { void (*before)(void), (*in_parent)(void), (*in_child)(void); } forks[MOST_HANDLERS];
static unsigned fork_count;

static void (*destructors[MOST_HANDLERS])(void *);
static unsigned key_count;
static __thread void *values[MOST_HANDLERS];

int pthread_atfork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void)) {
    if (fork_count == MOST_HANDLERS)
        stop_starting("the runtime has too many handlers for a fork");
    forks[fork_count++] = (__typeof__(*forks)){before, in_parent, in_child};
    return 0;
}

EXPORT pid_t harden_fork(void) {
    for (unsigned i = fork_count; i-- > 0;)
        if (forks[i].before)
            forks[i].before();
    pid_t child = ORIGINAL_AS("_Fork", harden_fork)();
    int error = errno;
    for (unsigned i = 0; i < fork_count; i++) {
        void (*after)(void) = child ? forks[i].in_parent : forks[i].in_child;
        if (after)
            after();
    }
    errno = error;
    return child;
}

int pthread_key_create(pthread_key_t *key, void (*destructor)(void *)) {
    if (key_count == MOST_HANDLERS)
        return EAGAIN;
    destructors[key_count] = destructor;
    *key = key_count++;
    return 0;
}

int pthread_setspecific(pthread_key_t key, const void *value) {
    values[key] = (void *)value;
    return 0;
}

// The program's destructors go first, since they may still enter the domain.
EXPORT void harden_end_thread(void) {
    ORIGINAL_AS("__nptl_deallocate_tsd", harden_end_thread)();
    for (unsigned key = 0; key < key_count; key++) {
        void *value = values[key];
        values[key] = NULL;
        if (value && destructors[key])
            destructors[key](value);
    }
}
