// Macros for the ways into masked code and out of it.
#include "../domain.inc"
#include "layout.h"
#include "offsets.h"

// Jumps to what stands in for the function at r11. If that is foreign code, it goes to `foreign`,
// or to `stub`, with its address in r11. Clobbers r10 and xmm8.
.macro resolve foreign, stub
.Lagain\@:
    imul r10d, r11d, TARGET_HASH
    shr r10d, TARGET_HASH_SHIFT
    and r10d, [rip + masking + MASKING_TARGET_MASK]
    add r10, [rip + masking + MASKING_TARGETS]
.Lprobe\@:
    cmp r11, [r10]
    jne .Lother\@
    mov r10, [r10 + 8]
    test r10, r10
    jle .Lconditional\@
    jmp r10
.Lother\@:
    add r10, 16
    cmp qword ptr [r10 - 16], 0
    jne .Lprobe\@
    lea r10, [rip + masking + MASKING_CODE - 16]
.Lnext_file\@:
    add r10, 16
    cmp qword ptr [r10], 0
    je \foreign
    cmp r11, [r10]
    jb .Lnext_file\@
    cmp r11, [r10 + 8]
    jae .Lnext_file\@
    // In a masked file, only the rewriter's stubs and jumps through a slot may lack a copy.
    lea r10, [r11 + 4]
    cmp dword ptr [r11], 0xfa1e0ff3 // endbr64
    cmovne r10, r11
    cmp word ptr [r10], 0xbb41 // mov r11d, number
    je \stub
    cmp dword ptr [r10], 0x245c894c // mov [rsp - 8], r11
    je \stub
    cmp byte ptr [r10], 0x90 // nop
    je .Lprefixed\@
    cmp byte ptr [r10], 0xf2 // bnd
    jne .Lbare\@
.Lprefixed\@:
    inc r10
.Lbare\@:
    cmp word ptr [r10], 0x25ff // jmp [slot]
    jne no_copy
    movsxd r11, dword ptr [r10 + 2]
    mov r11, [r10 + r11 + 6]
    jmp .Lagain\@
.Lconditional\@:
    jz \foreign // The target is 0.
    not r10
    vmovq xmm8, r11
    test r10b, r10b
    jz .Lwrapped\@
    find_thread r11
    cmp r10b, fs:[r11 + THREAD_LEVEL]
    vmovq r11, xmm8
    jne \stub
    shr r10, 8
    jmp r10
.Lwrapped\@:
    shr r10, 8
    mov r11, r10
    jmp \foreign
.endm

// Clobbers r10.
.macro catch_up
    mov r10, [rip + masking + MASKING_IS_SINGLE_THREADED]
    movzx r10d, byte ptr [r10]
    inc r10d
    cmp r10b, [rip + mask_process]
    je .Lfresh\@
    call catch_up_keeping
.Lfresh\@:
.endm

// Of the pad in xmm15.
.macro advance_pad
    cmp byte ptr [rip + mask_generator], MASK_GENERATOR_AES
    je .Laes\@
    vpaddq xmm15, xmm15, fs:[MASK_PAD_KEY]
    jmp .Ladvanced\@
.Laes\@:
    vaesenc xmm15, xmm15, fs:[MASK_PAD_KEY]
.Ladvanced\@:
.endm

.macro zero_vectors numbers:vararg
    .irp n, \numbers
    vpxor xmm\n, xmm\n, xmm\n
    .endr
.endm
