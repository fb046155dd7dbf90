// Allocates and frees objects in the slabs of an arena.
#include "../size_classes.h"
#include "arenas.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/single_threaded.h>

enum {
    LOCKS = 64,
    // Freed objects of at least this size go back to the kernel, once so many bytes are kept.
    LARGE = 256 << 10,
    MOST_KEPT = 32 << 20,
};

#define LARGEST_OBJECT ((size_t)1 << 38)

static struct __attribute__((aligned(64))) { pthread_mutex_t mutex; } locks[LOCKS];

// Another library's handler may allocate while a fork holds every lock.
static __thread bool is_forking;
static size_t kept_bytes;

static pthread_mutex_t *lock(unsigned class) {
    if (__libc_single_threaded || is_forking)
        return NULL;
    pthread_mutex_lock(&locks[class % LOCKS].mutex);
    return &locks[class % LOCKS].mutex;
}

static void unlock(pthread_mutex_t *mutex) {
    if (mutex)
        pthread_mutex_unlock(mutex);
}

static void before_fork(void) {
    for (int i = 0; i < LOCKS; i++)
        pthread_mutex_lock(&locks[i].mutex);
    is_forking = true;
}

static void after_fork(void) {
    is_forking = false;
    for (int i = 0; i < LOCKS; i++)
        pthread_mutex_unlock(&locks[i].mutex);
}

static void add_free_slot(struct slab *slab, size_t slot) {
    if (!slab->with_room) {
        slab->next_with_room = slab->arena->with_room[slab->class];
        slab->arena->with_room[slab->class] = slab;
    }
    slab->free_slots[slot / 64] |= 1UL << slot % 64;
    slab->with_room |= 1UL << slot / 64;
}

static struct slab *add_slab(struct arena *arena, unsigned class) {
    struct slab *slab = slab_make(arena, class_size(class));
    if (!slab)
        return NULL;
    slab->class = class;
    slab->is_clean = slab->slot_count == 1;
    add_free_slot(slab, 0);
    for (size_t word = 0; word * 64 < slab->slot_count; word++) {
        size_t left = slab->slot_count - word * 64;
        slab->free_slots[word] = left < 64 ? (1UL << left) - 1 : ~0UL;
        slab->with_room |= 1UL << word;
    }
    return slab;
}

static bool is_large(const struct slab *slab) {
    return slab->object_size >= LARGE && slab->slot_count == 1;
}

static uintptr_t take_slot(struct slab *slab) {
    unsigned word = __builtin_ctzl(slab->with_room);
    unsigned bit = __builtin_ctzl(slab->free_slots[word]);
    if (!(slab->free_slots[word] &= ~(1UL << bit)) && !(slab->with_room &= ~(1UL << word)))
        slab->arena->with_room[slab->class] = slab->next_with_room;
    if (is_large(slab) && !slab->is_clean)
        __atomic_fetch_sub(&kept_bytes, slab->size, __ATOMIC_RELAXED);
    slab->is_clean = false;
    return slab->start + (word * 64UL + bit) * slab->object_size;
}

void *object_allocate(struct arena *arena, size_t alignment, size_t size, bool zeroed) {
    void *object = NULL;
    bool is_clean = false;
    if (size <= LARGEST_OBJECT && alignment <= LARGEST_OBJECT) {
        // A slab is aligned as its objects' size is.
        unsigned class = class_for(size > alignment ? size : alignment);
        while (alignment > GRAIN && class_size(class) % alignment)
            class += 1;
        pthread_mutex_t *mutex = lock(class);
        struct slab *slab = arena->with_room[class];
        slab = slab ? slab : add_slab(arena, class);
        if (slab) {
            is_clean = slab->is_clean;
            object = (void *)take_slot(slab);
        }
        unlock(mutex);
    }
    if (!object)
        errno = ENOMEM;
    else if (zeroed && !is_clean)
        memset(object, 0, size);
    return object;
}

static void release_or_keep(struct slab *slab) {
    if (__atomic_add_fetch(&kept_bytes, slab->size, __ATOMIC_RELAXED) <= MOST_KEPT)
        return;
    int error = errno;
    slab->is_clean = KERNEL(madvise, slab->start, slab->size, MADV_DONTNEED) == 0;
    errno = error;
    if (slab->is_clean)
        __atomic_fetch_sub(&kept_bytes, slab->size, __ATOMIC_RELAXED);
}

static struct slab *slab_of(const void *object, size_t *slot) {
    struct slab *slab = slab_at((uintptr_t)object);
    size_t offset = slab ? (uintptr_t)object - slab->start : 0;
    *slot = slab ? offset / slab->object_size : 0;
    if (!slab || *slot * slab->object_size != offset || *slot >= slab->slot_count)
        stop_running("%p is freed or resized, and was never allocated", object);
    return slab;
}

void object_free(void *object) {
    size_t slot;
    struct slab *slab = slab_of(object, &slot);
    pthread_mutex_t *mutex = lock(slab->class);
    if (slab->free_slots[slot / 64] >> slot % 64 & 1)
        stop_running("%p is freed twice", object);
    if (is_large(slab))
        release_or_keep(slab);
    add_free_slot(slab, slot);
    unlock(mutex);
}

size_t object_size(const void *object) {
    size_t slot;
    return slab_of(object, &slot)->object_size;
}

// Handlers prepare in the reverse order, so the arenas' lock is taken after these, as always.
void objects_start(void) {
    pthread_atfork(before_fork, after_fork, after_fork);
}
