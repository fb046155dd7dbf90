// The protected heaps of `heap.h`, as zones of the keyed heap.
#include "../heap.h"
#include "keyed.h"

#include <string.h>
#include <sys/mman.h>

void heap_start(void) {
    origins_add_files();
    forks_start();
}

void *heap_allocate_aligned(enum domain domain, size_t alignment, size_t size) {
    void *object = keyed_allocate(domain, alignment, size);
    if (object)
        heap_label(object, 0);
    return object;
}

void *heap_allocate(enum domain domain, size_t size) {
    return heap_allocate_aligned(domain, 0, size);
}

// Outside the heap's band, at the object's offset.
static char *lent_copy_of(const void *bytes) {
    return (char *)((uintptr_t)(BAND - 1) << BAND_SHIFT) +
           ((uintptr_t)keyed.plain_key << KEY_SHIFT) + offset_of((uintptr_t)bytes);
}

void heap_free(void *pointer) {
    struct object object = object_at((uintptr_t)pointer);
    if (object.slab && object.slab->is_lent && object.slab->reciprocal)
        memset(lent_copy_of(pointer), 0, keyed_size_of(pointer));
    keyed_free(pointer);
}

void *heap_reallocate(void *object, size_t size) {
    return keyed_reallocate(object, size);
}

size_t heap_size_of(const void *object) {
    return keyed_size_of((void *)object);
}

void heap_empty_caches(void) {
}

void heap_lock_again(void) {
    space_relock();
    large_relock();
}

void heap_label(void *pointer, uint32_t site) {
    struct object object = object_at((uintptr_t)pointer);
    if (object.slab)
        object.slab->labels[object.slot] = site;
}

uint32_t heap_describe(const void *address, size_t *offset, size_t *size) {
    struct object object = heap_holds(address) ? object_at((uintptr_t)address) : (struct object){0};
    if (!object.slab)
        return 0;
    *offset = offset_of((uintptr_t)address) - offset_of(object_start(object));
    *size = padded_size(object_size(object));
    return object.slab->labels[object.slot];
}

// The copy lies at a fixed distance, so it lasts as long as the object, and is wiped with it.
void *heap_lend(void *bytes, size_t size) {
    if (!heap_holds(bytes) || heap_domain_of(bytes) != CONNECTION)
        return images_lend(bytes, size);
    struct object object = object_at((uintptr_t)bytes);
    size_t offset = 0, whole = 0;
    heap_describe(bytes, &offset, &whole);
    if (offset >= whole)
        return bytes;
    struct slab *slab = object.slab;
    space_lock();
    char *copies = lent_copy_of((void *)slab->start);
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    size_t room = slab->reciprocal ? (size_t)slab->units * UNIT : slab->slot_size;
    if (!slab->is_lent &&
        KERNEL(mmap, copies, room, PROT_READ | PROT_WRITE, flags, -1, 0) != (long)copies)
        stop_running("out of memory mappings; raise vm.max_map_count");
    slab->is_lent = true;
    space_unlock();
    return memcpy(lent_copy_of(bytes), bytes, size < whole - offset ? size : whole - offset);
}
