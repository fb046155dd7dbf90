// Built with: cc @compile_flags.txt -shared -fPIC -Wl,-z,initfirst -DTAKES_GS=0 (or 1)
// Preloaded, it takes what masked code needs of a thread before the runtime starts.
#include "../../runtime/mask/layout.h"

#include <asm/prctl.h>
#include <sys/syscall.h>

#ifndef TAKES_GS
#define TAKES_GS 0
#endif

__attribute__((constructor)) static void take(void) {
    long number = SYS_arch_prctl;
    if (TAKES_GS)
        __asm__ volatile("syscall" : "+a"(number) : "D"(ARCH_SET_GS), "S"(4096) : "rcx", "r11");
    else
        __asm__ volatile("movb $1, %%fs:%c0" : : "i"(MASK_PAD_32));
}
