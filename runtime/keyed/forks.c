// Gives the child of a fork a heap of its own. The parent copies it as the last thing before.
#include "../heap.h"
#include "keyed.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <unistd.h>

// The process whose heap is mapped.
static long owner;

void heap_copy_for_child(void) {
    space_copy();
}

static void before_fork(void) {
    int error = errno;
    small_lock_all();
    space_lock();
    if (space_has_secrets())
        call_service(SERVICE_COPY, NULL, 0, LONG_TERM);
    else
        space_copy();
    errno = error;
}

static void unlock(void) {
    space_unlock();
    small_unlock_all();
}

static void in_parent(void) {
    int error = errno;
    space_drop_copy();
    unlock();
    errno = error;
}

static void adopt(void) {
    if (!space_adopt_copy())
        stop_running("a child process has no copy of the keyed heap; raise `ulimit -v` and "
                     "vm.max_map_count, and make children with the C library's fork");
    owner = KERNEL(getpid, 0);
    // Or every child would give its objects the keys that its siblings do.
    keyed.seed = keyed_random = random_word();
}

static __thread bool has_adopted;

static void in_child(void) {
    int error = errno;
    if (!has_adopted)
        adopt();
    has_adopted = false;
    unlock();
    errno = error;
}

// The C library and other handlers may touch the heap before `in_child` runs.
bool forks_mend(uintptr_t address) {
    if (!space_holds(address) || has_adopted || owner == KERNEL(getpid, 0))
        return false;
    adopt();
    return has_adopted = true;
}

EXPORT pid_t _Fork(void) { // NOLINT(bugprone-reserved-identifier): it stands in for glibc's.
    static pid_t (*next)(void);
    next = next ? next : (pid_t(*)(void))dlsym(RTLD_NEXT, "_Fork");
    before_fork();
    pid_t child = next();
    child ? in_parent() : in_child();
    return child;
}

void forks_start(void) {
    owner = KERNEL(getpid, 0);
    pthread_atfork(before_fork, in_parent, in_child);
}
