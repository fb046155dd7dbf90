// What only `--keyed-heap=all` has: the allocator of the whole process.
#include "../keyed.h"

#include <errno.h>
#include <malloc.h>
#include <stdlib.h>

// The runtime's `free` and its kin go on to these.
void keyed_covers_all(void) {
    next_functions[NEXT_free] = keyed_free;
    next_functions[NEXT_realloc] = keyed_reallocate;
    next_functions[NEXT_malloc_usable_size] = keyed_size_of;
}

EXPORT void *malloc(size_t size) {
    return keyed_allocate(ORDINARY, 0, size);
}

EXPORT void *calloc(size_t count, size_t size) {
    size_t total;
    return keyed_allocate(ORDINARY, 0,
                          __builtin_mul_overflow(count, size, &total) ? SIZE_MAX : total);
}

// Like glibc's, this rounds the alignment up to a valid one.
EXPORT void *memalign(size_t alignment, size_t size) {
    if (alignment > (size_t)PTRDIFF_MAX + 1) {
        errno = EINVAL;
        return NULL;
    }
    size_t valid = 1;
    while (valid < alignment)
        valid *= 2;
    return keyed_allocate(ORDINARY, valid, size);
}

EXPORT void *aligned_alloc(size_t alignment, size_t size) __attribute__((alias("memalign")));

EXPORT int posix_memalign(void **result, size_t alignment, size_t size) {
    if (alignment < sizeof(void *) || alignment & (alignment - 1))
        return EINVAL;
    void *object = keyed_allocate(ORDINARY, alignment, size);
    if (object)
        *result = object;
    return object ? 0 : ENOMEM;
}

EXPORT void *valloc(size_t size) {
    return keyed_allocate(ORDINARY, PAGE, size);
}

EXPORT void *pvalloc(size_t size) {
    size_t whole = (size + PAGE - 1) & -(size_t)PAGE;
    return keyed_allocate(ORDINARY, PAGE, whole < size ? size : whole);
}
