// Mappings that carry a domain's key.
#include "lockdown/hooks.h"
#include "permissions.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/resource.h>

static const int private_pages = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

// Reserved address space counts against RLIMIT_AS, so under a limit only a share of it is taken.
size_t pages_allowance(size_t size, unsigned share_of_limit) {
    struct rlimit limit;
    getrlimit(RLIMIT_AS, &limit);
    while (size > limit.rlim_cur / share_of_limit)
        size /= 2;
    return size;
}

char *pages_reserve(size_t size, uintptr_t hint) {
    char *start = lockdown_reserve ? lockdown_reserve(size, private_pages)
                                   : mmap((void *)hint, size, PROT_NONE, private_pages, -1, 0);
    if (start == MAP_FAILED)
        stop_starting("cannot reserve address space for protected memory; raise `ulimit -v`");
    KERNEL(madvise, start, size, MADV_DONTDUMP);
    return start;
}

bool pages_protect(enum domain domain, void *start, size_t size) {
    return pages_protect_as(domain, start, size, PROT_READ | PROT_WRITE);
}

// Only the key, or what stands for it.
bool pages_assign(enum domain domain, void *start, size_t size, int protection) {
    if (sealed.uses_permissions)
        return permissions_protect(domain, start, size, protection);
    return KERNEL(pkey_mprotect, start, size, protection, sealed.keys[domain]) == 0;
}

bool pages_protect_as(enum domain domain, void *start, size_t size, int protection) {
    int error = errno;
    if (!pages_assign(domain, start, size, protection) ||
        KERNEL(madvise, start, size, MADV_DONTDUMP) != 0)
        return false;
    // A huge page would make each thread's stack and each size class cost 2 MB.
    KERNEL(madvise, start, size, MADV_NOHUGEPAGE);
    errno = error;
    return true;
}

// Keeps pages out of swap, as far as RLIMIT_MEMLOCK allows.
void pages_lock(void *start, size_t size) {
    int error = errno;
    KERNEL(mlock2, start, size, MLOCK_ONFAULT);
    errno = error;
}

// The filter of `--lockdown`, which may be a parent's, lets no protected page be replaced.
static bool empty_in_place(void *start, size_t size) {
    return errno == EPERM && KERNEL(munlock, start, size) == 0 &&
           KERNEL(mprotect, start, size, PROT_NONE) == 0 &&
           KERNEL(madvise, start, size, MADV_DONTNEED_LOCKED) == 0;
}

void pages_release(void *start, size_t size) {
    int error = errno;
    permissions_forget(start, size);
    if (KERNEL(mmap, start, size, PROT_NONE, private_pages | MAP_FIXED, -1, 0) == -1 &&
        !empty_in_place(start, size))
        stop_running("cannot discard protected memory; raise vm.max_map_count");
    KERNEL(madvise, start, size, MADV_DONTDUMP);
    errno = error;
}

void pages_unmap(void *start, size_t size) {
    permissions_forget(start, size);
    if (KERNEL(munmap, start, size) != 0)
        empty_in_place(start, size);
}
