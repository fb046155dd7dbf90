// The protected heap. Except for `heap_holds`, all of this runs inside the domain.
#pragma once

#include "runtime.h"

enum { HEAP_CLASSES = 72 };

// Freed objects that one thread reuses without locking.
struct heap_cache {
    struct free_list {
        struct free_object *first;
        size_t count;
    } lists[HEAP_CLASSES];
};

static inline bool heap_holds(const void *object) {
    return is_within(sealed.heap, sealed.heap_size, (uintptr_t)object);
}

void heap_start(void);

// The result is zeroed.
void *heap_allocate(size_t size);
void *heap_allocate_aligned(size_t alignment, size_t size);
void *heap_reallocate(void *object, size_t size);
void heap_free(void *object);
size_t heap_size_of(const void *object);
void heap_empty_cache(void);
void heap_lock_again(void);

// Copies public bytes that lie inside a protected object to where the program can read them.
void *heap_lend(void *bytes, size_t size);
