// What only an output of `--fallback mprotect` has. A key stays with its pages whatever the program
// does to them, but a recorded range does not, so the runtime stands in front of these functions.
#include "../permissions.h"
#include "../system_entries.h"

#include <stdarg.h>
#include <sys/mman.h>

// The kernel refuses any other before it changes anything.
static bool is_range(const void *start, size_t size) {
    const uintptr_t highest = (uintptr_t)1 << 47;
    return (uintptr_t)start % PAGE == 0 && (uintptr_t)start < highest && size &&
           size < highest - (uintptr_t)start;
}

static void add_or_stop(struct range range) {
    if (!permissions_add(range))
        stop_running("cannot protect a mapping; raise vm.max_map_count");
}

EXPORT int harden_munmap(void *start, size_t size) {
    if (is_range(start, size))
        permissions_forget(start, size);
    return (int)program_call(SYS_munmap, start, size);
}

void *follow_mmap(void *hint, size_t size, int protection, int flags, int file, off_t offset) {
    bool replaces = sealed.uses_permissions && flags & MAP_FIXED;
    unsigned long signals = replaces ? permissions_lock() : 0;
    void *start = (void *)program_call(SYS_mmap, hint, size, (long)protection, (long)flags,
                                       (long)file, offset);
    if (replaces && start != MAP_FAILED)
        ranges_remove((uintptr_t)start, pages_end(start, size));
    if (replaces)
        permissions_unlock(signals);
    return start;
}

int follow_mprotect(void *start, size_t size, int protection) {
    if (!sealed.uses_permissions)
        return (int)program_call(SYS_mprotect, start, size, (long)protection);
    unsigned long signals = permissions_lock();
    int result = (int)program_call(SYS_mprotect, start, size, (long)protection);
    struct range piece = {.end = (uintptr_t)start};
    // A call that fails may have opened the first pages.
    while (is_range(start, size) && (piece = ranges_first(piece.end, pages_end(start, size))).end) {
        piece.protection = result == 0 ? protection : piece.protection;
        add_or_stop(piece);
    }
    permissions_unlock(signals);
    return result;
}

static void *remap(void *old, size_t old_size, size_t size, int flags, void *wanted) {
    return (void *)program_call(SYS_mremap, old, old_size, size, (long)flags, wanted);
}

EXPORT void *harden_mremap(void *old, size_t old_size, size_t size, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    void *wanted = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) ? va_arg(arguments, void *) : NULL;
    va_end(arguments);
    // With no old size, a shared mapping gets a second address.
    if (!sealed.uses_permissions || !is_range(old, old_size ? old_size : 1))
        return remap(old, old_size, size, flags, wanted);
    unsigned long signals = permissions_lock();
    struct range before = ranges_first((uintptr_t)old, pages_end(old, old_size ? old_size : 1));
    if (before.end)
        ranges_remove(before.start, before.end);
    void *start = remap(old, old_size, size, flags, wanted);
    if (before.end && (start == MAP_FAILED || !old_size || flags & MREMAP_DONTUNMAP))
        ranges_add(before);
    if (start != MAP_FAILED && before.end)
        add_or_stop((struct range){(uintptr_t)start, pages_end(start, size), before.protection,
                                   before.domain});
    else if (start != MAP_FAILED)
        ranges_remove((uintptr_t)start, pages_end(start, size));
    permissions_unlock(signals);
    return start;
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares the name.
#define SAME(name, function) EXPORT __typeof__(name) name __attribute__((alias(#function)))
// The sandbox has a wrapper of its own, which takes these two names and then comes here.
SAME(mmap, follow_mmap) __attribute__((weak));
SAME(mmap64, follow_mmap) __attribute__((weak));
SAME(munmap, harden_munmap);
SAME(mremap, harden_mremap);
// Masking has a wrapper of its own, which takes these two names and then comes here.
SAME(mprotect, follow_mprotect) __attribute__((weak));
EXPORT __typeof__(mprotect) harden_mprotect __attribute__((alias("follow_mprotect"), weak));
