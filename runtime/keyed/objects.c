// The allocator, over small and large objects of any zone.
#include "keyed.h"

#include <errno.h>
#include <string.h>

// A slot's record has 16 bits for the room after its object.
enum { MOST_SMALL_ALIGNMENT = 16 << 10 };

void *keyed_allocate(unsigned zone, size_t alignment, size_t size) {
    void *object = size < LARGE && alignment <= MOST_SMALL_ALIGNMENT
                       ? small_allocate(zone, alignment, size)
                       : large_allocate(zone, alignment, size);
    if (!object)
        errno = ENOMEM;
    return object;
}

static struct object find(const void *pointer) {
    return is_keyed((uintptr_t)pointer) ? object_at((uintptr_t)pointer) : (struct object){0};
}

static bool starts_live_object(struct object object, const void *pointer) {
    return object.slab && object_is_live(object) && object_start(object) == (uintptr_t)pointer;
}

static __attribute__((noinline)) void report_free(const void *pointer) {
    report_violation(&(struct heap_violation){.address = (uintptr_t)pointer});
}

void keyed_free(void *pointer) {
    struct object object = find(pointer);
    if (pointer && !(object.slab && (object.slab->reciprocal ? small_free : large_free)(
                                        object, (uintptr_t)pointer)))
        report_free(pointer);
}

size_t keyed_size_of(void *pointer) {
    struct object object = find(pointer);
    return starts_live_object(object, pointer) ? padded_size(object_size(object)) : 0;
}

void *keyed_reallocate(void *pointer, size_t size) {
    if (!pointer)
        return keyed_allocate(ORDINARY, 0, size);
    struct object object = find(pointer);
    if (!size || !starts_live_object(object, pointer)) {
        keyed_free(pointer);
        return NULL;
    }
    void *result = !object.slab->reciprocal     ? large_resize(object, size)
                   : small_resize(object, size) ? pointer
                                                : NULL;
    if (result || !(result = keyed_allocate(zone_of((uintptr_t)pointer), 0, size)))
        return result;
    size_t old_size = padded_size(object_size(object));
    memcpy(result, pointer, size < old_size ? size : old_size);
    struct object moved = object_at((uintptr_t)result);
    if (moved.slab && moved.slab->labels && object.slab->labels)
        moved.slab->labels[moved.slot] = object.slab->labels[object.slot];
    keyed_free(pointer);
    return result;
}
