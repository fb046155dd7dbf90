// The allocator as the domain's libraries and the rest of the process see it.
//
// The libraries' imports of malloc and its kin are renamed to the `harden_` functions, which pick a
// heap by walking the call stack through the plan's trees. The plain names take a protected pointer
// from anyone.
#include "contexts.h"
#include "heap.h"

#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

// Ordinary objects up to this size are wiped when a library frees them, which covers secrets on
// paths that no trace saw. Record buffers are larger, and wiping them would cost every request.
enum { LARGEST_WIPED = 16 << 10 };

static struct {
    void (*free)(void *);
    void *(*realloc)(void *, size_t);
    size_t (*size_of)(void *); // NULL if the program's allocator cannot tell.
} ordinary;

#define FIND_HOME() find_home(__builtin_frame_address(0))

static inline void *labelled(void *object, size_t size, struct home home) {
    if (home.site && object && thread.level)
        heap_label(object, home.site);
    if (home.feeds_pool && object)
        page_kinds_set(object, size, PAGE_OF_POOL);
    return object;
}

// Own code may allocate a secret's memory with the domain closed.
static void *allocate_aligned(struct home home, size_t alignment, size_t size) {
    void *object = thread.level
                       ? heap_allocate_aligned(home.domain, alignment, size)
                       : call_service(SERVICE_ALLOCATE, (void *)alignment, size, CONNECTION);
    return labelled(object, size, home);
}

static inline void *allocate(struct home home, size_t size) {
    return !home.is_protected ? malloc(size)
           : thread.level     ? labelled(heap_allocate(home.domain, size), size, home)
                              : allocate_aligned(home, 0, size);
}

// For an object of either heap, from any level.
static void *serve(enum service service, void *object, size_t size) {
    return call_service(service, object, size, heap_domain_of(object));
}

EXPORT void *harden_malloc(size_t size) {
    return allocate(FIND_HOME(), size);
}

EXPORT void *harden_calloc(size_t count, size_t size) {
    size_t total;
    struct home home = FIND_HOME();
    if (!home.is_protected || __builtin_mul_overflow(count, size, &total))
        return calloc(count, size);
    return allocate(home, total);
}

static bool is_alignment(size_t alignment) {
    return alignment >= sizeof(void *) && !(alignment & (alignment - 1));
}

EXPORT int harden_posix_memalign(void **result, size_t alignment, size_t size) {
    struct home home = FIND_HOME();
    void *object = NULL;
    int error = 0;
    if (!is_alignment(alignment) || !home.is_protected)
        error = posix_memalign(&object, alignment, size);
    else if (!(object = allocate_aligned(home, alignment, size)))
        error = ENOMEM;
    if (!error)
        copy_bytes(result, &object, sizeof object);
    return error;
}

// Like glibc's, this rounds the alignment up to a valid one.
EXPORT void *harden_memalign(size_t alignment, size_t size) {
    struct home home = FIND_HOME();
    if (alignment > PTRDIFF_MAX || !home.is_protected)
        return memalign(alignment, size);
    size_t valid = sizeof(void *);
    while (valid < alignment)
        valid *= 2;
    return allocate_aligned(home, valid, size);
}

static size_t ordinary_size(void *object) {
    return ordinary.size_of ? ordinary.size_of(object) : SIZE_MAX;
}

static void free_ordinary(void *object, size_t size) {
    if (size <= LARGEST_WIPED)
        memset(object, 0, size);
    ordinary.free(object);
}

// A library may hand out the address of `free` or `realloc`, so a caller may be outside the domain.
EXPORT void harden_free(void *object) {
    if (heap_holds(object))
        thread.level > heap_domain_of(object) ? heap_free(object)
                                              : (void)serve(SERVICE_FREE, object, 0);
    else if (object)
        free_ordinary(object, ordinary_size(object));
}

// An object never moves to less protection. An ordinary one is moved here, so that it can be wiped.
static void *reallocate(struct home home, void *object, size_t size) {
    if (!object)
        return allocate(home, size);
    bool is_protected = heap_holds(object);
    if (is_protected && (!size || home.domain <= heap_domain_of(object)))
        return serve(SERVICE_REALLOCATE, object, size);
    size_t old_size = is_protected ? heap_size_of(object) : ordinary_size(object);
    if (!size || old_size == SIZE_MAX ||
        (!home.is_protected && (size <= old_size || old_size > LARGEST_WIPED)))
        return ordinary.realloc(object, size);
    if (home.is_protected && !thread.level)
        return call_service(SERVICE_ADOPT, object, size, CONNECTION);
    void *moved = allocate(home, size);
    if (moved) {
        copy_bytes(moved, object, size < old_size ? size : old_size);
        is_protected ? heap_free(object) : free_ordinary(object, old_size);
    }
    return moved;
}

EXPORT void *harden_realloc(void *object, size_t size) {
    return reallocate(FIND_HOME(), object, size);
}

EXPORT void *harden_reallocarray(void *object, size_t count, size_t size) {
    size_t total;
    struct home home = FIND_HOME();
    return reallocate(home, object, __builtin_mul_overflow(count, size, &total) ? SIZE_MAX : total);
}

void *run_service(enum service service, void *object, size_t size) {
    if (service == SERVICE_ALLOCATE)
        return (uintptr_t)object > _Alignof(max_align_t)
                   ? heap_allocate_aligned(CONNECTION, (uintptr_t)object, size)
                   : heap_allocate(CONNECTION, size);
    if (service == SERVICE_ADOPT)
        return reallocate((struct home){.is_protected = true, .domain = CONNECTION}, object, size);
    if (service == SERVICE_END_THREAD)
        heap_empty_caches();
    else if (service == SERVICE_LOCK)
        heap_lock_again();
#ifdef KEYED
    else if (service == SERVICE_COPY)
        heap_copy_for_child();
#endif
    else if (service == SERVICE_JUMP)
        jump_inside(object);
    else if (!heap_holds(object))
        return NULL;
    else if (service == SERVICE_FREE)
        heap_free(object);
    else
        return service == SERVICE_SIZE ? (void *)heap_size_of(object)
                                       : heap_reallocate(object, size);
    return NULL;
}

EXPORT void free(void *object) {
    // Looking up the next `free` may itself free an error text, which is then leaked.
    static __thread bool looking __attribute__((tls_model("initial-exec")));
    if (heap_holds(object)) {
        serve(SERVICE_FREE, object, 0);
    } else if (next_functions[NEXT_free]) {
        if (pools_piece_count && object)
            pools_forget(object);
        NEXT(free)(object);
    } else if (object && !__atomic_test_and_set(&looking, __ATOMIC_RELAXED)) {
        NEXT(free)(object);
    }
}

EXPORT void *realloc(void *object, size_t size) {
    return heap_holds(object) ? serve(SERVICE_REALLOCATE, object, size)
                              : NEXT(realloc)(object, size);
}

EXPORT size_t malloc_usable_size(void *object) {
    return heap_holds(object) ? (size_t)serve(SERVICE_SIZE, object, 0)
                              : NEXT(malloc_usable_size)(object);
}

static void *file_of(void *function) {
    struct dl_find_object found;
    return _dl_find_object(function, &found) == 0 ? found.dlfo_link_map : NULL;
}

// What the libraries would have called: the program's own allocator, if it defines one.
static void *first_definition(const char *name, enum next_index index) {
    void *function = dlsym(RTLD_DEFAULT, name);
    return file_of(function) == file_of(&ordinary) ? next_functions[index] : function;
}

void allocator_start(void) {
    ordinary.free = first_definition("free", NEXT_free);
    ordinary.realloc = first_definition("realloc", NEXT_realloc);
    ordinary.size_of = first_definition("malloc_usable_size", NEXT_malloc_usable_size);
    if (file_of(ordinary.size_of) != file_of(ordinary.realloc))
        ordinary.size_of = NULL;
}
