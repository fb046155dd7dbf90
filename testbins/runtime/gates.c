// Built with: cc @compile_flags.txt gates.c probe.c libtoy.so
// Calls through a gate give the stock answers, and leave no key in registers or on the stack.
#include "probe.h"

#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <threads.h>
#include <ucontext.h>
#include <unistd.h>

#define PAIR(n) (long)(n), (n) + 0.5
#define FIVE(n) PAIR(n), PAIR((n) + 1), PAIR((n) + 2), PAIR((n) + 3), PAIR((n) + 4)

// On a new thread this is the first call, which takes the gate's slow path.
static void *pass_variadic(void *unused) {
    errno = EDOM;
    double sum = toy_variadic(30, FIVE(1), FIVE(6), FIVE(11), FIVE(16), FIVE(21), FIVE(26));
    REQUIRE(errno == EDOM);
    fact("variadic", (long)(2 * sum));
    return unused;
}

static void arguments(void) {
    fact("twelve", toy_twelve(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12));
    pass_variadic(NULL);
    run_in_thread(pass_variadic);
    struct toy_block block;
    for (int i = 0; i < 40; i++)
        block.words[i] = i;
    block = toy_reverse(block);
    for (int i = 0; i < 40; i++)
        REQUIRE(block.words[i] == 39 - i);
}

static void results(void) {
    struct toy_pair pair = toy_pair(6, 5.0);
    fact("pair", pair.whole == 7 && pair.fraction == 2.5);
    fact("wide", toy_multiply(1L << 62, -12) == -((__int128)3 << 64));
    fact("long-double", toy_third(1.0L) == 1.0L / 3);
}

static void pointers(void) {
    fact("same", toy_exported_signer() == toy_sign && dlsym(RTLD_DEFAULT, "toy_sign") == toy_sign);
    fact("private", (long)toy_private_signer()(key, 5));
    toy_deallocator()(toy_expand(key, 64));
}

static void *register_destructors(void *unused) {
    toy_sign_at_exit(key);
    toy_keep_for_thread(key);
    return unused;
}

static void destructors(void) {
    fact("constructed", toy_was_constructed());
    run_in_thread(register_destructors);
}

// Stores the registers that a call may change, the three that can hold a result last.
static struct {
    uint64_t general[7];
    char vectors[14][32];
    char result_uppers[2][16];
    char results[40];
} saved;

static void registers(void) {
    __asm__ volatile("mov %%rsp, %%r12\n sub $128, %%rsp\n and $-16, %%rsp\n"
                     "mov %1, %%rdi\n mov $1, %%esi\n call toy_sign@PLT\n mov %%r12, %%rsp\n"
                     "mov %0, %%rax\n .irp r, rcx, rsi, rdi, r8, r9, r10, r11\n"
                     "mov %%\\r, (%%rax)\n add $8, %%rax\n .endr\n"
                     ".irp n, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n"
                     "vmovdqu %%ymm\\n, (%%rax)\n add $32, %%rax\n .endr\n"
                     "vextractf128 $1, %%ymm0, (%%rax)\n vextractf128 $1, %%ymm1, 16(%%rax)\n"
                     "movups %%xmm0, 32(%%rax)\n movups %%xmm1, 48(%%rax)\n mov %%rdx, 64(%%rax)"
                     :
                     : "r"(&saved), "r"(key)
                     : "rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12",
                       "memory");
    fact("pieces", pieces_in(&saved, sizeof saved - sizeof saved.results));
    fact("in-results", pieces_in(saved.results, sizeof saved.results));
}

static void stack(void) {
    toy_sign(key, 1);
    fact("pieces", pieces_in((char *)__builtin_frame_address(0) - 8192, 8192));
}

static void on_coroutine(void) {
    fact("sum", (long)toy_variadic(1, 2L, 3.0));
    fact("signature", (long)toy_sign(key, 3));
}

// A gate copies more of its caller's stack than there is.
static void coroutine(void) {
    enum { SIZE = 64 << 10 };
    char *area = mmap(NULL, SIZE + 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(mprotect(area, SIZE, PROT_READ | PROT_WRITE) == 0);
    ucontext_t here, there;
    getcontext(&there);
    there.uc_stack = (stack_t){.ss_sp = area, .ss_size = SIZE};
    there.uc_link = &here;
    makecontext(&there, on_coroutine, 0);
    swapcontext(&here, &there);
}

static void call_again(const void *copy) {
    static int depth;
    if (++depth < 100)
        toy_call(copy, call_again);
    else
        fact("signature", (long)toy_sign(copy, 3));
}

static void callbacks(void) {
    toy_call(key, call_again);
    fact("readable", is_readable(key));
}

static void *look_from_thread(void *unused) {
    fact("readable", is_readable(key));
    return unused;
}

static int look_from_c11_thread(void *unused) {
    (void)unused;
    fact("readable-in-c11", is_readable(key));
    return 0;
}

static void create_threads(const void *copy) {
    (void)copy;
    run_in_thread(look_from_thread);
    thrd_t thread;
    REQUIRE(thrd_create(&thread, look_from_c11_thread, NULL) == thrd_success);
    thrd_join(thread, NULL);
}

static void thread_in_callback(void) {
    toy_call(key, create_threads);
}

static void *outer_caller;

__attribute__((noinline)) void walk_stack(const void *copy) {
    (void)copy;
    void *frames[32];
    bool found = false;
    for (int i = backtrace(frames, 32); i--;)
        found |= frames[i] == outer_caller;
    fact("crossed", found);
}

__attribute__((noinline)) void *enter_and_walk(void *unused) {
    outer_caller = __builtin_return_address(0);
    toy_call(key, walk_stack);
    return unused;
}

static void backtraces(void) {
    enter_and_walk(NULL);
    run_in_thread(enter_and_walk);
}

static void own_keys(void) {
    int own = pkey_alloc(0, 0);
    for (int rights = 0; rights < 4; rights++) {
        pkey_set(own, rights);
        toy_sign(key, 1);
        REQUIRE(pkey_get(own) == rights);
    }
    fact("readable", is_readable(key));
}

// Enters each WRPKRU of the runtime with a value that it must not accept there.
static void try_wrpkru(const unsigned char *at) {
    // Read through a volatile, or this program would hold the instruction too.
    static const volatile unsigned char wrpkru[] = {0x0f, 0x01, 0xef};
    if (at[0] != wrpkru[0] || at[1] != wrpkru[1] || at[2] != wrpkru[2])
        return;
    int status;
    if (fork() == 0)
        __asm__ volatile("jmp *%0" : : "r"(at), "a"(0xaaaaaaa8), "c"(0), "d"(0));
    wait(&status);
    fact(WIFSIGNALED(status) && WTERMSIG(status) == SIGILL ? "trapped" : "passed", 1);
}

static int try_runtime(struct dl_phdr_info *file, size_t size, void *unused) {
    (void)size, (void)unused;
    for (int i = 0; strstr(file->dlpi_name, "libharden-rt") && i < file->dlpi_phnum; i++) {
        const Elf64_Phdr *part = &file->dlpi_phdr[i];
        for (size_t at = 0; part->p_flags & PF_X && at + 3 <= part->p_filesz; at++)
            try_wrpkru((unsigned char *)file->dlpi_addr + part->p_vaddr + at);
    }
    return 0;
}

static void wrong_pkru(void) {
    dl_iterate_phdr(try_runtime, NULL);
}

const struct test_case cases[] = {
    {"arguments", arguments},
    {"results", results},
    {"pointers", pointers},
    {"destructors", destructors},
    {"registers", registers},
    {"stack", stack},
    {"coroutine", coroutine},
    {"callbacks", callbacks},
    {"thread-in-callback", thread_in_callback},
    {"backtraces", backtraces},
    {"own-keys", own_keys},
    {"wrong-pkru", wrong_pkru},
    {0},
};
