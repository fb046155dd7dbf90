// MASK_LINK_FRESH for each generator. They change only xmm14 and xmm15.
#include "offsets.h"
#include "shares.inc"

#define MOST_RDRAND_TRIES 1024

// For the other helpers, which may lose the flags.
helper mask_fresh
    cmp byte ptr [rip + mask_generator], MASK_GENERATOR_XORSHIFT
    je mask_fresh_xorshift
    ja mask_fresh_rdrand
label mask_fresh_aes
    take_pad
    vaesenc xmm15, xmm15, fs:[MASK_STEP_KEY]
    ret RED_ZONE
end mask_fresh

// Vigna's xorshift128+, in both halves at once.
helper mask_fresh_xorshift
    vpbroadcastq xmm14, fs:[XORSHIFT_STATE]
    vpsllq xmm15, xmm14, 23
    vpxor xmm14, xmm14, xmm15
    vpsrlq xmm15, xmm14, 18
    vpxor xmm14, xmm14, xmm15
    vpbroadcastq xmm15, fs:[XORSHIFT_STATE + 8]
    vmovq fs:[XORSHIFT_STATE], xmm15
    vpxor xmm14, xmm14, xmm15
    vpsrlq xmm15, xmm15, 5
    vpxor xmm14, xmm14, xmm15
    vpbroadcastq xmm15, fs:[XORSHIFT_STATE + 8]
    vmovq fs:[XORSHIFT_STATE + 8], xmm14
    vpaddq xmm15, xmm15, xmm14
    ret RED_ZONE
end mask_fresh_xorshift

// rax and the flags may be secret, so they wait in xmm14 and not on the stack.
helper mask_fresh_rdrand
    vmovq xmm14, rax
    lahf
    seto al
    vpinsrd xmm14, xmm14, eax, 2
    rdrand rax
    jnc .Lfailed
.Ldrawn:
    vmovq xmm15, rax
    vpunpcklqdq xmm15, xmm15, xmm15
    vpextrd eax, xmm14, 2
    add al, 0x7f
    sahf
    vmovq rax, xmm14
    ret RED_ZONE
.Lfailed:
    mov dword ptr fs:[RDRAND_TRIES], MOST_RDRAND_TRIES
1:  pause
    rdrand rax
    jc .Ldrawn
    dec dword ptr fs:[RDRAND_TRIES]
    jnz 1b
    mov r11d, STOP_RDRAND
    jmp mask_link_stop
end mask_fresh_rdrand
