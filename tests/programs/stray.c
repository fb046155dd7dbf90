// A WRPKRU in an immediate. The macros leave it out, or add sequences of other classes.
#include <immintrin.h>
#include <stdio.h>

#ifdef REAL
void write_keys(unsigned rights) {
    _wrpkru(rights);
}

void load_state(void *area, long long components) {
    _xrstor(area, components);
}
#endif

#ifdef GATE
__asm__(".data; mask: .long 12; expected: .long 0\n"
        ".text; gate: .cfi_startproc; wrpkru; and mask(%rip), %eax; cmp expected(%rip), %eax\n"
        "je 1f; ud2; 1: ret; .cfi_endproc");
#endif

int main(void) {
#ifdef DATA
    puts("\x0f\x01\xef");
#elif !defined(CLEAN)
    printf("%x\n", 0xef010f);
#endif
    return 0;
}
