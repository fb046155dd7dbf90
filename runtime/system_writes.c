// Changes code that is already mapped, and leaves none of it writable.
//
// A write in place keeps the page part of its file for debuggers and profilers, but another thread
// could run half of it. So where there are threads, a changed copy takes the page's place in one
// system call. Each way has a second form for kernels that refuse to make code writable.
#include "system.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/single_threaded.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { CODE = PROT_READ | PROT_EXEC, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };

struct pages {
    uint8_t *start;
    size_t size;
};

static struct pages pages_holding(const uint8_t *at, size_t size) {
    uintptr_t start = round_down((uintptr_t)at, PAGE);
    return (struct pages){(uint8_t *)start, round_up((uintptr_t)at + size, PAGE) - start};
}

// The pages stay executable throughout, since they may hold `mprotect` itself.
static bool write_unprotected(const uint8_t *at, const uint8_t *bytes, size_t size) {
    struct pages pages = pages_holding(at, size);
    if (mprotect(pages.start, pages.size, CODE | PROT_WRITE) != 0)
        return false;
    memcpy((uint8_t *)at, bytes, size);
    return mprotect(pages.start, pages.size, CODE) == 0;
}

// Raw system calls, because the C library's are points at which a thread may be cancelled.
static bool write_and_check(long file, const uint8_t *bytes, size_t size, uintptr_t offset) {
    return file >= 0 && syscall(SYS_pwrite64, file, bytes, size, offset) == (long)size;
}

static void close_file(long file) {
    if (file >= 0)
        syscall(SYS_close, file);
}

static bool write_through_proc(const uint8_t *at, const uint8_t *bytes, size_t size) {
    long file = syscall(SYS_openat, AT_FDCWD, "/proc/self/mem", O_WRONLY | O_CLOEXEC);
    bool written = write_and_check(file, bytes, size, (uintptr_t)at);
    close_file(file);
    return written && !memcmp(at, bytes, size);
}

static bool write_in_place(const uint8_t *at, const uint8_t *bytes, size_t size) {
    return write_unprotected(at, bytes, size) || write_through_proc(at, bytes, size);
}

static bool swap_for_anonymous(struct pages pages, const uint8_t *content) {
    uint8_t *copy = mmap(NULL, pages.size, CODE, PRIVATE, -1, 0);
    if (copy == MAP_FAILED)
        return false;
    if (write_in_place(copy, content, pages.size) &&
        mremap(copy, pages.size, pages.size, MREMAP_MAYMOVE | MREMAP_FIXED, pages.start) !=
            MAP_FAILED)
        return true;
    munmap(copy, pages.size);
    return false;
}

static bool swap_for_file(struct pages pages, const uint8_t *content) {
    // A write past this limit would raise SIGXFSZ.
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < pages.size)
        return false;
    int file = memfd_create("harden", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    bool swapped =
        write_and_check(file, content, pages.size, 0) &&
        fcntl(file, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW) == 0 &&
        mmap(pages.start, pages.size, CODE, MAP_PRIVATE | MAP_FIXED, file, 0) != MAP_FAILED;
    close_file(file);
    return swapped;
}

bool write_code(const uint8_t *at, const uint8_t *bytes, size_t size) {
    if (__libc_single_threaded && write_in_place(at, bytes, size))
        return true;
    struct pages pages = pages_holding(at, size);
    uint8_t *content = mmap(NULL, pages.size, PROT_READ | PROT_WRITE, PRIVATE, -1, 0);
    if (content == MAP_FAILED)
        return false;
    // From memory and not from the file, so that a debugger's breakpoints stay.
    memcpy(content, pages.start, pages.size);
    memcpy(content + (at - pages.start), bytes, size);
    bool swapped = swap_for_anonymous(pages, content) || swap_for_file(pages, content);
    munmap(content, pages.size);
    return swapped;
}
