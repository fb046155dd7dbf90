/* Holds the bytes of a file in one chosen place, for the tests of `harden scan`.
 *
 * Build: cc -O1 -pthread holder.c
 * Run:   holder PLACE FILE
 *
 * It prints "ready" and waits for the end of standard input. Then it prints how many SIGRTMIN
 * signals it took. The file is read straight into its place, so there is exactly one copy.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIZE = 1 << 16, PAGE = 4096 };

static const char *place;
static const char *path;
static int key = -1;
static atomic_int signals_taken;
static atomic_int registers_loaded;

static void check(int ok, const char *what) {
    if (!ok)
        err(1, "%s", what);
}

static int has(const char *word) {
    return strstr(place, word) != NULL;
}

static char *map(size_t size, int protection, int flags) {
    char *memory = mmap(NULL, size, protection, flags | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    check(memory != MAP_FAILED, "mmap");
    return memory;
}

static void fill(char *memory) {
    int file = open(path, O_RDONLY);
    check(file >= 0 && read(file, memory, SIZE - PAGE) > 0, path);
    close(file);
}

/* Moves the bytes from memory to a register, wipes the memory, and sleeps for ever. */
#define HOLD(load, ...)                                                                            \
    __asm__ volatile(load "\n"                                                                     \
                          "movq $0, (%0); movq $0, 8(%0); movq $0, 16(%0); movq $0, 24(%0)\n"      \
                          "movl $1, (%1)\n"                                                        \
                          "1: mov $34, %%eax; syscall; jmp 1b" /* pause */                         \
                     :                                                                             \
                     : "D"(memory), "S"(&registers_loaded)                                         \
                     : "rax", "rcx", "r11", "memory", __VA_ARGS__)

static void *hold_in_register(void *memory) {
    if (has("open"))
        pkey_set(key, 0);
    if (has("r12"))
        HOLD("mov 8(%0), %%r12", "r12");
    else if (has("ymm"))
        HOLD("vmovdqu (%0), %%ymm9", "xmm9");
    else
        HOLD("movdqu (%0), %%xmm9", "xmm9");
    return NULL;
}

static char *place_bytes(void) {
    if (has("shared")) {
        /* Written by a child, so that this process has no page table entry for it. */
        char *memory = map(SIZE, PROT_READ | PROT_WRITE, MAP_SHARED);
        if (fork() == 0) {
            fill(memory);
            _exit(0);
        }
        check(wait(NULL) > 0, "wait");
        return memory;
    }
    char *memory = map(1UL << 40, PROT_NONE, MAP_PRIVATE) + (1UL << 39);
    check(mprotect(memory, SIZE, PROT_READ | PROT_WRITE) == 0, "mprotect");
    if (has("undumped"))
        check(madvise(memory, SIZE, MADV_DONTDUMP) == 0, "madvise");
    /* Unaligned, and across a page boundary. */
    fill(memory + PAGE - 5);
    if (has("keyed"))
        check(pkey_mprotect(memory, SIZE, PROT_READ | PROT_WRITE, key) == 0, "pkey_mprotect");
    return memory + PAGE - 5;
}

static void count_signal(int number) {
    (void)number;
    signals_taken++;
}

int main(int argc, char **argv) {
    if (argc != 3)
        errx(2, "usage: holder PLACE FILE");
    place = argv[1];
    path = argv[2];
    /* Under Yama only an ancestor may attach, and the scanner is a sibling. */
    prctl(PR_SET_PTRACER, getppid());
    signal(SIGRTMIN, count_signal);
    if (has("keyed") || has("open")) {
        key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
        check(key >= 0, "pkey_alloc");
    }
    if (has("domain"))
        check(pkey_mprotect(map(PAGE, PROT_READ, MAP_PRIVATE), PAGE, PROT_READ, key) == 0, "key");
    char *memory = place_bytes();
    if (has("register")) {
        pthread_t thread;
        check(pthread_create(&thread, NULL, hold_in_register, memory) == 0, "pthread_create");
        while (!registers_loaded)
            usleep(1000);
    }
    puts("ready");
    fflush(stdout);
    while (getchar() != EOF)
        continue;
    printf("%d\n", signals_taken);
    return 0;
}
