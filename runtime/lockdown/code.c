// Scans the code that is mapped after start-up, and refuses any with an unsafe sequence.
//
// The filter leaves one way to new code, a private mapping of a file. ld.so makes those with an
// `mmap` of its own, also for the C library's modules, so the system call itself is replaced.
#include "lockdown.h"

#include "../system.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MARGIN = SEQUENCE_SIZE - 1 };

static bool is_readable(const uint8_t *page) {
    return KERNEL(madvise, page, PAGE, MADV_POPULATE_READ) == 0;
}

// A sequence may lie across the edge between two mappings.
static const uint8_t *find_unsafe(const uint8_t *start, const uint8_t *end) {
    struct code code = {.start = is_readable(start - PAGE) ? start - MARGIN : start,
                        .end = is_readable(end) ? end + MARGIN : end};
    const uint8_t *at = code.start;
    while ((at = find_sequence(at, code.end)) && is_guarded(&code, at))
        at++;
    return at;
}

static void report(int file, const uint8_t *sequence, long offset) {
    char link[sizeof "/proc/self/fd/-2147483648"];
    char path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    bool is_named = readlink(link, path, sizeof path - 1) > 0;
    say("--lockdown refused to map %s as code: it has an unsafe %s sequence at offset %#lx; "
        "remove that with `harden degadget`",
        is_named ? path : "a file", is_wrpkru(sequence) ? "WRPKRU" : "XRSTOR", offset);
}

static bool is_safe(const uint8_t *start, size_t size, int file, long offset) {
    struct stat status;
    if (fstat(file, &status) != 0)
        return false;
    // Pages beyond the file's end cannot be read.
    size_t left = status.st_size > offset ? status.st_size - offset : 0;
    size = round_up(size < left ? size : left, PAGE);
    const uint8_t *sequence = size ? find_unsafe(start, start + size) : NULL;
    if (!sequence)
        return true;
    report(file, sequence, offset + (sequence - start));
    return false;
}

long code_map(void *hint, size_t size, long protection, long flags, long file, long offset) {
    int error = errno;
    long start = KERNEL(mmap, hint, size, protection | PROT_READ, flags, file, offset);
    if (start == -1) {
        start = -errno;
    } else if (!is_safe((const uint8_t *)start, size, (int)file, offset)) {
        // The caller of a fixed mapping still counts the range as its own.
        if (flags & MAP_FIXED)
            KERNEL(mprotect, start, size, PROT_NONE);
        else
            KERNEL(munmap, start, size);
        start = -EACCES;
    }
    errno = error;
    return start;
}

static void watch_file(const struct code *code) {
    static const uint8_t system_call[] = {0xb8, SYS_mmap, 0, 0, 0, 0x0f, 0x05}; // With `mov eax`.
    unsigned count = 0;
    const uint8_t *at = code->start;
    for (; (at = memmem(at, code->end - at, system_call, sizeof system_call)); at++, count++) {
        const char *problem = patch_with_call(code, at, sizeof system_call, checked_mmap);
        if (problem)
            stop_starting("--lockdown cannot replace the mmap of %s: %s", code->file, problem);
    }
    if (!count)
        stop_starting("--lockdown does not know the mmap of %s; harden the program with a newer "
                      "harden, or without --lockdown",
                      code->file);
}

void code_watch(void) {
    system_each_code(watch_file);
}
