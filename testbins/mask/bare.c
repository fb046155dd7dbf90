// Linked into the programs of `helpers.c` and `sweep.c`. See `bare.h`.
#include "bare.h"

#include <asm/prctl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

uint8_t *shares, *masked;
void *links[PAGE / sizeof(void *)];
uint32_t mask_generator;

// Stands for the generators other than AES, and spoils the register that they may.
__asm__(".globl mask_fresh\n"
        "mask_fresh: vmovdqu %fs:0x180, %xmm15\n"
        "vaesenc %fs:0x190, %xmm15, %xmm15\n"
        "vmovdqu %xmm15, %fs:0x180\n"
        "vpcmpeqd %xmm14, %xmm14, %xmm14\n"
        "ret $128");

// The wrappers need the whole runtime.
void wrappers_each(void *add) {
    (void)add;
}

void prints_each(void *add) {
    (void)add;
}

void fail(int line, const char *condition) {
    fprintf(stderr, "line %d: %s\n", line, condition);
    exit(1);
}

uint64_t draw(void) {
    static __thread uint64_t state = 1;
    state = state * 6364136223846793005 + 1442695040888963407;
    return state >> 32 ^ state << 32 >> 8;
}

void bare_start_thread(void) {
    char *pads = (char *)__builtin_thread_pointer() + MASK_PAD_16;
    REQUIRE(getrandom(pads, MASK_THREAD_STATE - MASK_PAD_16, 0) > 0);
}

void bare_start(unsigned generator) {
    uint8_t *space = mmap(NULL, 2UL * MASK_DISTANCE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    shares = space + PAGE;
    masked = shares - MASK_BASE;
    REQUIRE(!mprotect(shares, AREA, PROT_READ | PROT_WRITE));
    REQUIRE(!mprotect(shares + MASK_DISTANCE / PAGE * PAGE, AREA + PAGE, PROT_READ | PROT_WRITE));
    REQUIRE(!syscall(SYS_arch_prctl, ARCH_SET_GS, MASK_BASE));
    mask_generator = generator;
    mask_helpers_link(links);
    mask_locks_start();
    bare_start_thread();
}

void call_helper(unsigned link, size_t size, struct machine *machine) {
    register uint64_t r8 __asm__("r8") = machine->r8;
    register uint64_t r9 __asm__("r9") = machine->r9;
    register uint64_t r11 __asm__("r11") = machine->r11;
    __asm__ volatile("vmovdqu %[vector], %%ymm15\n"
                     "lea -128(%%rsp), %%rsp\n"
                     "call *%[helper]\n"
                     "vmovdqu %%ymm15, %[vector]"
                     : "+a"(machine->rax), "+c"(machine->rcx), "+d"(machine->rdx),
                       "+S"(machine->rsi), "+D"(machine->rdi), "+r"(r8), "+r"(r9),
                       "+r"(r11), [vector] "+m"(machine->vector)
                     : [helper] "r"(links[link / sizeof *links + __builtin_ctzl(size)])
                     : "r10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
    machine->r8 = r8;
    machine->r9 = r9;
    machine->r11 = r11;
}
