// Threads that wait on a masked word of four bytes. The kernel can neither read it nor find it, so
// they wait on a plain word in its place.
#include "../system_entries.h"
#include "loans.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

enum { ONCE_IS_DONE = 2, QUEUES = 64 };

// An exception may leave `pthread_once`. The proxy then stays listed, and serves the next try.
static struct proxy {
    struct proxy *next;
    const int *control;
    pthread_once_t once;
    unsigned users;
} * proxies;

static pthread_mutex_t proxies_lock = PTHREAD_MUTEX_INITIALIZER;

static bool is_done(const int *control) {
    return mask_access(MASK_LINK_LOAD, (uintptr_t)control, sizeof *control, 0) == ONCE_IS_DONE;
}

static struct proxy **place_of_proxy(const int *control) {
    struct proxy **place = &proxies;
    while (*place && (*place)->control != control)
        place = &(*place)->next;
    return place;
}

static struct proxy *join_proxy(const int *control) {
    struct proxy **place = place_of_proxy(control);
    if (!*place && !(*place = calloc(1, sizeof **place)))
        stop_running("no memory for `pthread_once`");
    (*place)->control = control;
    (*place)->users++;
    return *place;
}

int mask_once(int *control, void (*start)(void)) {
    mask_thread_ready();
    if (is_done(control))
        return 0;
    pthread_mutex_lock(&proxies_lock);
    struct proxy *proxy = is_done(control) ? NULL : join_proxy(control);
    pthread_mutex_unlock(&proxies_lock);
    if (!proxy)
        return 0;
    pthread_once(&proxy->once, start);
    pthread_mutex_lock(&proxies_lock);
    if (*place_of_proxy(control) == proxy) {
        mask_access(MASK_LINK_STORE, (uintptr_t)control, sizeof *control, ONCE_IS_DONE);
        *place_of_proxy(control) = proxy->next;
    }
    if (!--proxy->users)
        free(proxy);
    pthread_mutex_unlock(&proxies_lock);
    return 0;
}

// Each wake-up counts on a queue that several words share, and wakes all who wait there. A futex
// may always wake a thread for nothing.
long mask_futex(uint32_t *word, int operation, uint32_t value, const void *time, void *other,
                uint32_t bits) {
    static uint32_t queues[QUEUES];
    int command = operation & FUTEX_CMD_MASK;
    bool waits = command == FUTEX_WAIT || command == FUTEX_WAIT_BITSET;
    struct timespec limit;
    if (waits && mask_open_alias(time))
        time = mask_memmove(&limit, time, sizeof limit);
    uint32_t *queue = &queues[(uintptr_t)word / sizeof *word % QUEUES];
    if (!mask_open_alias(word) || (!waits && command != FUTEX_WAKE && command != FUTEX_WAKE_BITSET))
        return program_call(SYS_futex, word, operation, value, time, other, bits);
    operation |= FUTEX_PRIVATE_FLAG;
    if (!waits) {
        __atomic_fetch_add(queue, 1, __ATOMIC_SEQ_CST);
        long woken = program_call(SYS_futex, queue, operation, INT_MAX, NULL, NULL, bits);
        return woken > value ? value : woken;
    }
    for (;;) {
        uint32_t wakings = __atomic_load_n(queue, __ATOMIC_SEQ_CST);
        if (mask_access(MASK_LINK_LOAD, (uintptr_t)word, sizeof *word, 0) != value) {
            errno = EAGAIN;
            return -1;
        }
        long result = program_call(SYS_futex, queue, operation, wakings, time, NULL, bits);
        if (result == 0 || errno != EAGAIN)
            return result;
    }
}
