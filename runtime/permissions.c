// Counts the threads that hold each domain. The first to come and the last to go change its pages.
#include "permissions.h"

#include <errno.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

// A gate comes here with arguments or results in the vector registers.
#define IN_GATES __attribute__((target("general-regs-only")))

enum { FREE, TAKEN, AWAITED };

// The child of a fork finds zeros here, so the lock is never held across one. It could not be: the
// C library takes locks of its own later, and their holders may be waiting at a gate.
struct holders {
    uint32_t lock;
    bool are_counted;
    int counts[DOMAINS];
};

IN_GATES static bool apply(const struct range *range) {
    int protection = sealed.holders->counts[range->domain] ? range->protection : PROT_NONE;
    return KERNEL(mprotect, range->start, range->end - range->start, protection) == 0;
}

IN_GATES static void apply_all(enum domain domain) {
    for (const struct range *range = ranges; range < ranges + range_count; range++)
        if (range->end && range->domain == domain && !apply(range))
            stop_running("cannot change the permissions of protected memory at %#lx; raise "
                         "vm.max_map_count, or run the program where it gets protection keys",
                         range->start);
}

IN_GATES unsigned long permissions_lock(void) {
    const unsigned long all = ~0UL;
    unsigned long signals;
    KERNEL(rt_sigprocmask, SIG_BLOCK, &all, &signals, sizeof all);
    struct holders *holders = sealed.holders;
    if (!__sync_bool_compare_and_swap(&holders->lock, FREE, TAKEN)) {
        int error = errno;
        while (__atomic_exchange_n(&holders->lock, AWAITED, __ATOMIC_ACQUIRE) != FREE)
            KERNEL(futex, &holders->lock, FUTEX_WAIT_PRIVATE, AWAITED);
        errno = error;
    }
    for (enum domain domain = 0; !holders->are_counted && domain < DOMAINS; domain++) {
        holders->counts[domain] = thread.held > domain;
        apply_all(domain);
    }
    holders->are_counted = true;
    return signals;
}

IN_GATES void permissions_unlock(unsigned long signals) {
    if (__atomic_exchange_n(&sealed.holders->lock, FREE, __ATOMIC_RELEASE) == AWAITED)
        KERNEL(futex, &sealed.holders->lock, FUTEX_WAKE_PRIVATE, 1);
    KERNEL(rt_sigprocmask, SIG_SETMASK, &signals, NULL, sizeof signals);
}

IN_GATES static void count(enum domain domain, int change) {
    int *holders = &sealed.holders->counts[domain];
    bool was_open = *holders;
    *holders += change;
    if (was_open != (*holders != 0))
        apply_all(domain);
}

IN_GATES void permissions_hold(unsigned level) {
    if (level == thread.held)
        return;
    unsigned long signals = permissions_lock();
    for (enum domain domain = 0; domain < DOMAINS; domain++)
        count(domain, (level > domain) - (thread.held > domain));
    thread.held = level;
    permissions_unlock(signals);
}

void permissions_pin(unsigned level, int change) {
    unsigned long signals = permissions_lock();
    for (enum domain domain = 0; domain < level; domain++)
        count(domain, change);
    permissions_unlock(signals);
}

bool permissions_add(struct range range) {
    if (!apply(&range))
        return false;
    ranges_add(range);
    return true;
}

bool permissions_protect(enum domain domain, void *start, size_t size, int protection) {
    unsigned long signals = permissions_lock();
    bool added = permissions_add(
        (struct range){(uintptr_t)start, pages_end(start, size), protection, domain});
    permissions_unlock(signals);
    return added;
}

void permissions_forget(void *start, size_t size) {
    if (!sealed.uses_permissions)
        return;
    unsigned long signals = permissions_lock();
    ranges_remove((uintptr_t)start, pages_end(start, size));
    permissions_unlock(signals);
}

enum domain permissions_domain_at(const void *address) {
    unsigned long signals = permissions_lock();
    struct range found = ranges_first((uintptr_t)address, (uintptr_t)address + 1);
    permissions_unlock(signals);
    return found.end ? found.domain : DOMAINS;
}

// Closes at once what only the parent's other threads held.
static void after_fork_in_child(void) {
    *sealed.holders = (struct holders){0};
    permissions_unlock(permissions_lock());
}

void permissions_start(void) {
    sealed.holders = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (sealed.holders == MAP_FAILED)
        stop_starting("no memory to count the threads in each domain");
    // This covers the forks that run no handlers.
    madvise(sealed.holders, PAGE, MADV_WIPEONFORK);
    pthread_atfork(NULL, NULL, after_fork_in_child);
    ranges_start();
    sealed.other_bits = UINT32_MAX;
    sealed.connection = LEVEL_CONNECTION;
    sealed.open = LEVEL_LONG_TERM;
    sealed.uses_permissions = true;
}
