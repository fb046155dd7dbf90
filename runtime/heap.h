// The protected heaps, one for each domain. Except for the first two functions, all of this runs
// with the domain open. Under masking they hand out aliases, and take real addresses too.
#pragma once

#include "mask/mask.h"

enum { HEAP_CLASSES = 72 };

// Freed objects that one thread reuses without locking.
struct heap_cache {
    struct free_list {
        struct free_object *first;
        size_t count;
    } lists[HEAP_CLASSES];
};

#ifdef KEYED
#include "keyed/keyed.h"

static inline bool heap_holds(const void *object) {
    return is_keyed((uintptr_t)object) && zone_of((uintptr_t)object) != ORDINARY &&
           keyed.is_used[key_of((uintptr_t)object)];
}

static inline enum domain heap_domain_of(const void *object) {
    return zone_of((uintptr_t)object);
}

// An address that is the same for every alias of a byte.
static inline uintptr_t heap_place_of(uintptr_t address) {
    return heap_holds((void *)address) ? with_key(0, offset_of(address)) : address;
}

void heap_copy_for_child(void);
struct signal_frame;
bool heap_mend(
    struct signal_frame *frame); // Returns whether the fault was the heap's own business.
#else
static inline bool heap_holds(const void *object) {
    return is_within(sealed.heaps, DOMAINS * sealed.heap_size, (uintptr_t)real_of(object));
}

static inline enum domain heap_domain_of(const void *object) {
    return (size_t)((const char *)real_of(object) - sealed.heaps) < sealed.heap_size ? CONNECTION
                                                                                     : LONG_TERM;
}

static inline uintptr_t heap_place_of(uintptr_t address) {
    return (uintptr_t)real_of((void *)address);
}
#endif

void heap_start(void);

// The result is zeroed.
void *heap_allocate(enum domain domain, size_t size);
void *heap_allocate_aligned(enum domain domain, size_t alignment, size_t size);
void *heap_reallocate(void *object, size_t size);
void heap_free(void *object);
size_t heap_size_of(const void *object);
void heap_empty_caches(void);
void heap_lock_again(void);

// Objects carry their site where a fault needs it: in the long-term heap, and if faults are logged.
void heap_label(void *object, uint32_t site);
// The site of the object that holds an address, or 0.
uint32_t heap_describe(const void *address, size_t *offset, size_t *size);

// Copies public bytes that lie inside a protected object to where the program can read them.
void *heap_lend(void *bytes, size_t size);
