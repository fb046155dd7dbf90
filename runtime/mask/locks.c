// The locks of `locks.h`, for code that holds them for more than one access.
#include "locks.h"

#include "access.h"

#include <pthread.h>
#include <signal.h>

enum { LOCKS = 1 << LOCK_BITS };

static struct __attribute__((aligned(1 << LOCK_SIZE_BITS))) lock {
    uint32_t sequence;
} locks[LOCKS];

struct lock *const mask_first_lock = locks;
bool mask_is_shared;

// helpers.S
void mask_wait_for(const struct lock *lock);

static bool try_lock(struct lock *lock) {
    return !(__atomic_fetch_or(&lock->sequence, 1, __ATOMIC_ACQUIRE) & 1);
}

static void unlock(struct lock *lock) {
    __atomic_store_n(&lock->sequence, lock->sequence + 1, __ATOMIC_RELEASE);
}

static size_t stripes_in(uintptr_t alias, size_t size) {
    return mask_is_shared ? (alias % STRIPE_SIZE + size - 1) / STRIPE_SIZE + 1 : 0;
}

// Stripes that lie within a few pages have different locks.
static struct lock *lock_of(uintptr_t alias, size_t stripe) {
    return &locks[(uint32_t)((alias >> STRIPE_BITS) + stripe) * LOCK_HASH >> (32 - LOCK_BITS)];
}

void mask_lock(uintptr_t alias, size_t size) {
    for (size_t held = 0; held < stripes_in(alias, size);) {
        struct lock *next = lock_of(alias, held);
        if (try_lock(next)) {
            held++;
            continue;
        }
        while (held)
            unlock(lock_of(alias, --held));
        mask_wait_for(next);
    }
}

void mask_unlock(uintptr_t alias, size_t size) {
    for (size_t i = 0; i < stripes_in(alias, size); i++)
        unlock(lock_of(alias, i));
}

unsigned long mask_block_signals(void) {
    unsigned long all = ~(1UL << (SIGSEGV - 1) | 1UL << (SIGTRAP - 1));
    unsigned long before;
    KERNEL(rt_sigprocmask, SIG_BLOCK, &all, &before, sizeof before);
    return before;
}

void mask_restore_signals(unsigned long before) {
    KERNEL(rt_sigprocmask, SIG_SETMASK, &before, NULL, sizeof before);
}

static unsigned long signals_before_fork;

// The child would get half of another thread's store, and a lock that nobody releases. All others
// give way, so this alone may wait while it holds locks.
static void before_fork(void) {
    if (!mask_is_shared)
        return;
    unsigned long signals = mask_block_signals();
    for (struct lock *lock = locks; lock < locks + LOCKS; lock++)
        while (!try_lock(lock))
            mask_wait_for(lock);
    signals_before_fork = signals;
}

static void after_fork(void) {
    if (!mask_is_shared)
        return;
    unsigned long signals = signals_before_fork;
    for (struct lock *lock = locks; lock < locks + LOCKS; lock++)
        unlock(lock);
    mask_restore_signals(signals);
}

// Handlers that are registered later, and may use masked memory, run outside these.
void mask_locks_start(void) {
    pthread_atfork(before_fork, after_fork, after_fork);
}

void mask_share(void) {
    mask_is_shared = true;
}
