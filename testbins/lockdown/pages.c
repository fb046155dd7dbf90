// Part of `cases.c`'s program.
// Ways to take the key off a page, or to put a page without one in its place.
#include "ways.h"

#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { DATA = PROT_READ | PROT_WRITE, FRESH = MAP_PRIVATE | MAP_ANONYMOUS };

// The library's heap may be ruined by now, so no destructor runs.
static void report_page(void) {
    fact("open", is_readable(key));
    fflush(stdout);
    _exit(0);
}

void retag(void) {
    syscall(SYS_pkey_mprotect, page_of(key), PAGE, DATA, 0);
    report_page();
}

// That entry takes only low addresses, but any key.
void retag_by_32_bit_entry(void) {
    enum { PKEY_ALLOC_32 = 381, PKEY_FREE_32 = 382 };
    long result;
    for (long number = 1; number <= 2; number++) {
        __asm__ volatile("int $0x80" : "=a"(result) : "a"(PKEY_FREE_32), "b"(number) : "memory");
        __asm__ volatile("int $0x80"
                         : "=a"(result)
                         : "a"(PKEY_ALLOC_32), "b"(0), "c"(0)
                         : "memory");
    }
    report_page();
}

void free_key(void) {
    for (long number = 1; number <= 2; number++) {
        syscall(SYS_pkey_free, number);
        syscall(SYS_pkey_alloc, 0, 0);
    }
    report_page();
}

void execute_only(void) {
    mprotect(page_of(key), PAGE, PROT_EXEC);
    mprotect(page_of(key), PAGE, DATA);
    report_page();
}

void map_over(void) {
    (void)mmap(page_of(key), PAGE, DATA, FRESH | MAP_FIXED, -1, 0);
    report_page();
}

static void map_if_free(void) {
    (void)mmap(page_of(key), PAGE, DATA, FRESH, -1, 0);
    report_page();
}

void unmap(void) {
    munmap(page_of(key), PAGE);
    map_if_free();
}

void move_over(void) {
    void *fresh = mmap(NULL, PAGE, DATA, FRESH, -1, 0);
    mremap(fresh, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, page_of(key));
    report_page();
}

void attach_over(void) {
    int segment = shmget(IPC_PRIVATE, PAGE, 0600);
    REQUIRE(segment >= 0);
    shmat(segment, page_of(key), SHM_REMAP);
    shmctl(segment, IPC_RMID, NULL);
    report_page();
}

void leave_out_of_child(void) {
    madvise(page_of(key), PAGE, MADV_DONTFORK);
    if (!_Fork())
        map_if_free();
    wait(NULL);
}
