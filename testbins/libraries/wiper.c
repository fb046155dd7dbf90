// Built with: cc @compile_flags.txt wiper.c -lsodium
// Says whether a mark that a call left on the stack is there, before and after sodium_stackzero.
// That must wipe the program's stack, and not the one behind a gate.
#include <sodium.h>
#include <stdbool.h>
#include <stdio.h>

enum { MARK = 0x5a, DEPTH = 16384 };

static __attribute__((noinline)) uintptr_t leave_mark(void) {
    volatile char frame[DEPTH];
    frame[0] = MARK;
    uintptr_t address;
    __asm__("mov %1, %0" : "=r"(address) : "r"(frame));
    return address;
}

int main(void) {
    const volatile char *mark = (const char *)leave_mark();
    bool before = *mark == MARK;
    sodium_stackzero(2 * (size_t)DEPTH);
    bool after = *mark == MARK;
    printf("%s\n%s\n", before ? "left" : "wiped", after ? "left" : "wiped");
    return 0;
}
