// The allocator as the process sees it. The program gets the arenas. The C library's heap is left
// to the sandbox, and is entered only from there, since a library can spoil its records.
#include "../system_entries.h"
#include "arenas.h"

#include <errno.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// NOLINTBEGIN(bugprone-reserved-identifier): glibc's other names for its allocator.
#pragma GCC visibility push(default)
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_memalign(size_t alignment, size_t size);
void *__libc_realloc(void *object, size_t size);
void __libc_free(void *object);
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier)

// What grows beyond this is given room to grow by half again.
enum { LARGE_GROWTH = 256 << 10 };

static size_t (*library_size_of)(void *);

// Other libraries' constructors may allocate before start-up.
static inline bool is_for_library(void) {
    return side.is_inside || !library_size_of;
}

static inline struct arena *arena_for(const uintptr_t *saved_rbp) {
    struct walk walk;
    walk_start(&walk, saved_rbp);
    return site_of(&walk)->arena;
}

#define ARENA() arena_for(__builtin_frame_address(0))

static void *allocate(struct arena *arena, size_t alignment, size_t size, bool zeroed) {
    void *object = object_allocate(arena, alignment, size, zeroed);
    if (arena->site)
        side.last_doubted = (uintptr_t)object;
    return object;
}

EXPORT void *malloc(size_t size) {
    return is_for_library() ? __libc_malloc(size) : allocate(ARENA(), 0, size, false);
}

EXPORT void *calloc(size_t count, size_t size) {
    size_t total;
    if (is_for_library() || __builtin_mul_overflow(count, size, &total))
        return __libc_calloc(count, size);
    return allocate(ARENA(), 0, total, true);
}

// Like glibc's, this rounds the alignment up to a valid one.
EXPORT void *memalign(size_t alignment, size_t size) {
    if (is_for_library() || alignment > PTRDIFF_MAX)
        return __libc_memalign(alignment, size);
    size_t valid = 1;
    while (valid < alignment)
        valid *= 2;
    return allocate(ARENA(), valid, size, false);
}

EXPORT void *aligned_alloc(size_t alignment, size_t size) __attribute__((alias("memalign")));

EXPORT int posix_memalign(void **result, size_t alignment, size_t size) {
    if (alignment < sizeof(void *) || alignment & (alignment - 1))
        return EINVAL;
    void *object = is_for_library() ? __libc_memalign(alignment, size)
                                    : allocate(ARENA(), alignment, size, false);
    if (object)
        *result = object;
    return object ? 0 : ENOMEM;
}

EXPORT void *valloc(size_t size) {
    return is_for_library() ? __libc_memalign(PAGE, size) : allocate(ARENA(), PAGE, size, false);
}

EXPORT void *pvalloc(size_t size) {
    size_t whole = size + PAGE - 1 < size ? size : page_of(size + PAGE - 1);
    return is_for_library() ? __libc_memalign(PAGE, whole) : allocate(ARENA(), PAGE, whole, false);
}

static bool is_programs(const void *object) {
    return bytes_hold(arenas_space, (uintptr_t)object);
}

// A thread that has never been inside, or is ending, is not given a stack just for this.
static void *on_its_side(void *function, void *object) {
    bool crosses = is_programs(object) ? side.is_inside : !side.is_inside && side.cell;
    return crosses ? ACROSS(function, object) : ((void *(*)(void *))function)(object);
}

static void free_any(void *object) {
    if (object)
        on_its_side(is_programs(object) ? (void *)object_free : (void *)__libc_free, object);
}

static size_t size_of_any(void *object) {
    return (size_t)on_its_side(is_programs(object) ? (void *)object_size : (void *)library_size_of,
                               object);
}

// The caller's rights do the copying, so a library cannot read a withheld object this way.
static void *reallocate_any(void *object, size_t size) {
    if (side.is_inside && !is_programs(object))
        return __libc_realloc(object, size);
    if (object && !size) {
        free_any(object);
        return NULL;
    }
    size_t old_size = object ? size_of_any(object) : 0;
    struct arena *arena = side.is_inside ? NULL : ARENA();
    if (arena && arena == arena_at((uintptr_t)object) && size <= old_size && size >= old_size / 2)
        return object;
    bool grows = old_size >= LARGE_GROWTH && size > old_size && size < old_size + old_size / 2;
    void *moved = arena && grows ? allocate(arena, 0, old_size + old_size / 2, false) : NULL;
    if (!moved)
        moved = arena ? allocate(arena, 0, size, false) : __libc_malloc(size);
    if (moved && object) {
        memcpy(moved, object, size < old_size ? size : old_size);
        free_any(object);
    }
    return moved;
}

// In `fallback/mappings.c`.
__typeof__(mmap) follow_mmap __attribute__((weak, visibility("hidden")));

// A mapping keeps no record of its site, so it is closed only where a workload showed it withheld.
EXPORT void *mmap(void *hint, size_t size, int protection, int flags, int file, off_t offset) {
    void *start = follow_mmap ? follow_mmap(hint, size, protection, flags, file, offset)
                              : (void *)program_call(SYS_mmap, hint, size, (long)protection,
                                                     (long)flags, (long)file, offset);
    if (start == MAP_FAILED || is_for_library() || protection & PROT_EXEC || !sandbox.key ||
        !sandbox.tables->closes_mappings)
        return start;
    struct walk walk;
    walk_start(&walk, __builtin_frame_address(0));
    if (site_of(&walk)->is_withheld && !pages_close((uintptr_t)start, size, protection))
        stop_running("cannot close a mapping to the sandbox; raise vm.max_map_count");
    return start;
}

EXPORT __typeof__(mmap) mmap64 __attribute__((alias("mmap")));

// The runtime's `free` and its kin go on to these.
void sandbox_allocator_start(void) {
    walk_prepare();
    arenas_start();
    objects_start();
    library_size_of = next_functions[NEXT_malloc_usable_size];
    next_functions[NEXT_free] = free_any;
    next_functions[NEXT_realloc] = reallocate_any;
    next_functions[NEXT_malloc_usable_size] = size_of_any;
}
