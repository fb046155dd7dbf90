// The allocator as the domain's libraries and the rest of the process see it.
//
// The libraries' imports of malloc and its kin are renamed to the `harden_` functions, which pick a
// heap by walking the call stack through the plan's tree. The plain names take a protected pointer
// from anyone.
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

static inline uint32_t place_of(uintptr_t address) {
    for (unsigned i = 1; i < sealed.tables->image_count; i++)
        if (address - sealed.biases[i] < sealed.images[i].size)
            return sealed.images[i].first_place + (address - sealed.biases[i]);
    return 0;
}

static inline const struct table_edge *find_edge(uint32_t node, uint32_t place) {
    uint32_t hash = (((uint64_t)node << 32 | place) * 0x9e3779b97f4a7c15ULL) >> 40;
    for (;; hash++) {
        const struct table_edge *edge = &sealed.edges[hash & (sealed.tables->edge_count - 1)];
        if (edge->node == node && edge->place == place)
            return edge;
        if (!edge->node)
            return NULL;
    }
}

// `frame` is the frame pointer of the function that the library called.
static inline bool is_secret_context(uintptr_t *frame) {
    uintptr_t *rbp = (uintptr_t *)frame[0];
    uintptr_t *rsp = frame + 2;
    for (uint32_t node = NODE_ROOT;;) {
        const struct table_edge *edge = find_edge(node, place_of(rsp[-1]));
        if (!edge)
            return false;
        node = edge->next;
        if (node == NODE_PROTECT)
            return true;
        rsp = (edge->base_is_rbp ? rbp : rsp) + edge->frame_words;
        if (edge->saved_rbp_words)
            rbp = (uintptr_t *)rsp[edge->saved_rbp_words];
    }
}

#define CALLER_IS_SECRET() is_secret_context(__builtin_frame_address(0))

EXPORT void *harden_malloc(size_t size) {
    return CALLER_IS_SECRET() ? heap_allocate(size) : malloc(size);
}

EXPORT void *harden_calloc(size_t count, size_t size) {
    size_t total;
    if (!CALLER_IS_SECRET() || __builtin_mul_overflow(count, size, &total))
        return calloc(count, size);
    return heap_allocate(total);
}

static bool is_alignment(size_t alignment) {
    return alignment >= sizeof(void *) && !(alignment & (alignment - 1));
}

EXPORT int harden_posix_memalign(void **result, size_t alignment, size_t size) {
    if (!is_alignment(alignment) || !CALLER_IS_SECRET())
        return posix_memalign(result, alignment, size);
    void *object = heap_allocate_aligned(alignment, size);
    if (object)
        *result = object;
    return object ? 0 : ENOMEM;
}

// Like glibc's, this rounds the alignment up to a valid one.
EXPORT void *harden_memalign(size_t alignment, size_t size) {
    if (alignment > PTRDIFF_MAX || !CALLER_IS_SECRET())
        return memalign(alignment, size);
    size_t valid = sizeof(void *);
    while (valid < alignment)
        valid *= 2;
    return heap_allocate_aligned(valid, size);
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
        thread.inside ? heap_free(object) : (void)call_service(SERVICE_FREE, object, 0);
    else if (object)
        free_ordinary(object, ordinary_size(object));
}

// A protected object stays protected. An ordinary one is moved here, so that it can be wiped.
EXPORT void *harden_realloc(void *object, size_t size) {
    if (heap_holds(object))
        return call_service(SERVICE_REALLOCATE, object, size);
    bool secret = CALLER_IS_SECRET();
    if (!object)
        return secret ? heap_allocate(size) : malloc(size);
    size_t old_size = ordinary_size(object);
    if (!size || old_size == SIZE_MAX ||
        (!secret && (size <= old_size || old_size > LARGEST_WIPED)))
        return ordinary.realloc(object, size);
    void *moved = secret ? heap_allocate(size) : malloc(size);
    if (moved) {
        memcpy(moved, object, size < old_size ? size : old_size);
        free_ordinary(object, old_size);
    }
    return moved;
}

void *run_service(enum service service, void *object, size_t size) {
    if (service == SERVICE_END_THREAD)
        heap_empty_cache();
    else if (service == SERVICE_LOCK)
        heap_lock_again();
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
        call_service(SERVICE_FREE, object, 0);
    } else if (next_functions[NEXT_free]) {
        NEXT(free)(object);
    } else if (object && !__atomic_test_and_set(&looking, __ATOMIC_RELAXED)) {
        NEXT(free)(object);
    }
}

EXPORT void *realloc(void *object, size_t size) {
    return heap_holds(object) ? call_service(SERVICE_REALLOCATE, object, size)
                              : NEXT(realloc)(object, size);
}

EXPORT size_t malloc_usable_size(void *object) {
    return heap_holds(object) ? (size_t)call_service(SERVICE_SIZE, object, 0)
                              : NEXT(malloc_usable_size)(object);
}

static void *file_of(void *function) {
    Dl_info info;
    return dladdr(function, &info) ? info.dli_fbase : NULL;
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
