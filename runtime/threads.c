// Gives each thread that enters a domain its protected stacks, and follows threads and forks.
#include "heap.h"
#include "signals.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <threads.h>

enum {
    // A thread's two stacks lie together, each above a guard, with the long-term one lower.
    LONG_TERM_STACK = 2 << 20,
    STACKS = LONG_TERM_STACK + (8 << 20),
    GUARD = 64 << 10,
    LOCKED = 256 << 10, // OpenSSL stays well within this; the rest is for callbacks.
    // A pool's threads free each other's objects, so their caches all creep up to the limit.
    FIRST_CACHED_BYTES = 64 << 10,
    LATER_CACHED_BYTES = 4 << 10,
    SHARE_OF_ADDRESS_LIMIT = 8,
    SIGNAL_SET_IDS = 33, // glibc sends this to every thread to change user or group.
};

// gdb and glibc's fortified longjmp take a caller's frame at a lower address for corruption. So
// the stacks lie at a random place below where the kernel maps other stacks.
#define LOWEST_PLACE ((uintptr_t)1 << 44)
#define PLACES ((uintptr_t)1 << 44)

__thread struct thread thread;

static bool taken[MOST_STACKS];
static pthread_key_t exit_key;

static char *stack_end(enum domain domain) {
    return (char *)(thread.caches[domain] + 1);
}

static void lock_stacks(void) {
    for (enum domain domain = 0; domain < DOMAINS; domain++)
        shares_lock(stack_end(domain) - LOCKED, LOCKED);
}

enum domain thread_stack_at(const void *address) {
    const char *start = stack_end(LONG_TERM) - LONG_TERM_STACK;
    return is_within(start, LONG_TERM_STACK, (uintptr_t)address) ? LONG_TERM : CONNECTION;
}

enum domain any_stack_at(uintptr_t address) {
    return (address - (uintptr_t)sealed.stacks) % STACKS < LONG_TERM_STACK ? LONG_TERM : CONNECTION;
}

struct position thread_resting_position(void) {
    if (thread.interruption)
        return thread.interruption->position;
    return (struct position){
        .tops = {(char *)thread.caches[CONNECTION], (char *)thread.caches[LONG_TERM]}};
}

static bool make_stack(enum domain domain, char *start, char *end) {
    thread.caches[domain] = (struct heap_cache *)end - 1;
    return shares_protect(domain, start + GUARD, end - start - GUARD);
}

static void take_stacks(void) {
    size_t count = sealed.stacks_size / STACKS;
    size_t index = 0;
    while (index < count && (!shares_fit(sealed.stacks + index * STACKS, STACKS) ||
                             __atomic_test_and_set(&taken[index], __ATOMIC_ACQUIRE)))
        index++;
    char *start = sealed.stacks + index * STACKS;
    if (index == count || !make_stack(LONG_TERM, start, start + LONG_TERM_STACK) ||
        !make_stack(CONNECTION, start + LONG_TERM_STACK, start + STACKS))
        stop_running("no room for another protected stack; raise `ulimit -v` or use fewer threads");
    if (IS_MASKED)
        mask_thread_ready();
    thread.cached_bytes = index ? LATER_CACHED_BYTES : FIRST_CACHED_BYTES;
    thread.position = thread_resting_position();
    lock_stacks();
    thread_pages_take(index);
    pthread_setspecific(exit_key, start);
}

// A handler may enter the domain first, and the thread must not get a second stack.
void thread_first_gate(void) {
    const unsigned long all = ~0UL;
    unsigned long before;
    KERNEL(rt_sigprocmask, SIG_BLOCK, &all, &before, sizeof all);
    if (!thread.position.tops[CONNECTION])
        take_stacks();
    KERNEL(rt_sigprocmask, SIG_SETMASK, &before, NULL, sizeof all);
}

// If another destructor enters the domain later, the thread gets a stack and comes here again.
static void release_stacks(void *stack) {
    // The program's destructors come after this one, and may still use its thread-local variables.
    if (thread_pages_exist() && !thread.is_ending) {
        thread.is_ending = true;
        pthread_setspecific(exit_key, stack);
        return;
    }
    size_t index = ((char *)stack - sealed.stacks) / STACKS;
    call_service(SERVICE_END_THREAD, NULL, 0, LONG_TERM);
    // The thread may have ended inside, with no unwinder to take it through the gates.
    if (sealed.uses_permissions)
        close_domains();
    thread.position = (struct position){0};
    thread.interruption = NULL;
    pages_release(stack, STACKS);
    masks_release((char *)stack + GUARD, STACKS - GUARD);
    thread_pages_release(index);
    __atomic_clear(&taken[index], __ATOMIC_RELEASE);
}

static void after_fork_in_child(void) {
    call_service(SERVICE_LOCK, NULL, 0, LONG_TERM);
    images_lock_globals();
    lock_stacks();
    thread_pages_after_fork(taken);
}

void threads_start(void) {
    uintptr_t place = LOWEST_PLACE + (random_word() % PLACES & -(uintptr_t)PAGE);
    sealed.stacks_size = pages_allowance((size_t)MOST_STACKS * STACKS, SHARE_OF_ADDRESS_LIMIT);
    sealed.stacks =
        IS_MASKED ? planes_reserve(sealed.stacks_size) : pages_reserve(sealed.stacks_size, place);
    if (pthread_key_create(&exit_key, release_stacks) != 0)
        stop_starting("no thread-specific key is left");
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

struct start {
    void *(*function)(void *);
    void *argument;
};

// A new thread inherits PKRU, and so an open key if it was created inside the domain.
static void *start_outside(void *allocated) {
    struct start start = *(struct start *)allocated;
    close_domains();
    free(allocated);
    return start.function(start.argument);
}

// Redirects a thread that is being created inside the domain. Returns false if out of memory.
static bool close_on_start(struct start *start) {
    if (IS_MASKED)
        mask_share();
    if (!thread.level)
        return true;
    struct start *allocated = malloc(sizeof *allocated);
    if (allocated) {
        *allocated = *start;
        *start = (struct start){start_outside, allocated};
    }
    return allocated;
}

static int finish_creating(struct start start, int result) {
    static bool adopted;
    if (result != 0 && start.function == start_outside)
        free(start.argument);
    if (IS_MASKED)
        mask_catch_up();
    // The C library installs this handler when the first thread is created.
    if (result == 0 && !__atomic_test_and_set(&adopted, __ATOMIC_RELAXED))
        handlers_adopt(SIGNAL_SET_IDS);
    return result;
}

EXPORT int pthread_create(pthread_t *id, const pthread_attr_t *attributes,
                          void *(*function)(void *), void *argument) {
    struct start start = {function, argument};
    if (!close_on_start(&start))
        return EAGAIN;
    return finish_creating(start,
                           NEXT(pthread_create)(id, attributes, start.function, start.argument));
}

EXPORT int thrd_create(thrd_t *id, thrd_start_t function, void *argument) {
    struct start start = {(void *)function, argument};
    if (!close_on_start(&start))
        return thrd_nomem;
    return finish_creating(start, NEXT(thrd_create)(id, (void *)start.function, start.argument));
}
