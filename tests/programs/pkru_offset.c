// Prints where PKRU lies in an XSAVE area, which differs between processors.
#include <cpuid.h>
#include <stdio.h>

enum { XSAVE_LEAF = 0xd, PKRU_COMPONENT = 9 };

int main(void) {
    unsigned offset;
    unsigned unused[3];
    __cpuid_count(XSAVE_LEAF, PKRU_COMPONENT, unused[0], offset, unused[1], unused[2]);
    printf("%u\n", offset);
    return 0;
}
