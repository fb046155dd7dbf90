// Secrets that a program takes from a pool of its own. The pool hands out its piece as before, and
// the caller gets a protected object in its place. That object is freed with the block that holds
// the piece, or when the pool gives the same piece to another secret.
#include "heap.h"
#include "own.h"

#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>

enum { BUCKETS = 1024, LARGEST_BLOCK = BUCKETS * PAGE };

struct tie {
    struct tie *next;
    uintptr_t piece;
    void *object;
};

size_t pools_piece_count;

// By the piece's page.
static struct tie *ties[BUCKETS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static struct tie **bucket_of(uintptr_t address) {
    return &ties[address / PAGE % BUCKETS];
}

static void release(struct tie **link, uintptr_t start, size_t size) {
    if (!__atomic_load_n(link, __ATOMIC_RELAXED))
        return;
    struct tie *ended = NULL;
    pthread_mutex_lock(&mutex);
    while (*link) {
        struct tie *tie = *link;
        if (tie->piece - start >= size) {
            link = &tie->next;
            continue;
        }
        *link = tie->next;
        tie->next = ended;
        ended = tie;
        pools_piece_count--;
    }
    pthread_mutex_unlock(&mutex);
    for (struct tie *next; ended; ended = next) {
        next = ended->next;
        call_service(SERVICE_FREE, ended->object, 0, CONNECTION);
        NEXT(free)(ended);
    }
}

void pools_forget(void *block) {
    uintptr_t start = (uintptr_t)block;
    size_t size = NEXT(malloc_usable_size)(block);
    uintptr_t end = start + (size < LARGEST_BLOCK ? size : LARGEST_BLOCK);
    for (uintptr_t page = start / PAGE * PAGE; page < end; page += PAGE)
        release(bucket_of(page), start, size);
}

void *pool_replace(void *piece, uint32_t word, const uintptr_t *arguments, uintptr_t *frame) {
    struct own_rule rule = own_rule_for(frame);
    // One that was replaced before may have come back through a free list.
    if (!piece || !rule.site || heap_holds(piece))
        return piece;
    // The argument may be an `int`, with anything above it.
    uint32_t size = arguments[__builtin_ctz(word >> OWN_CHECKED_BIT)];
    struct tie **bucket = bucket_of((uintptr_t)piece);
    release(bucket, (uintptr_t)piece, 1);
    // The pool may promise more alignment than the heap does.
    size_t alignment = (size_t)1 << __builtin_ctzl((uintptr_t)piece | 64);
    void *object = call_service(SERVICE_ALLOCATE, (void *)alignment, size, CONNECTION);
    struct tie *tie = malloc(sizeof *tie);
    if (!object || !tie)
        stop_running("out of memory for a protected piece of a pool");
    if (rule.feeds_pool)
        page_kinds_set(object, size, PAGE_OF_POOL);
    pthread_mutex_lock(&mutex);
    *tie = (struct tie){*bucket, (uintptr_t)piece, object};
    *bucket = tie;
    pools_piece_count++;
    pthread_mutex_unlock(&mutex);
    return object;
}

static void before_fork(void) {
    pthread_mutex_lock(&mutex);
}

static void after_fork(void) {
    pthread_mutex_unlock(&mutex);
}

void pools_start(void) {
    if (sealed.own_tree.edges)
        pthread_atfork(before_fork, after_fork, after_fork);
}
