// Macros for the code that opens and closes the domain.
#include "layout.h"

// Whoever jumps straight to the WRPKRU with another value in eax gets no further than the UD2.
// `gadget-check` knows a gate by these five instructions. Clobbers eax, ecx and edx.
.macro write_pkru expected
    wrpkru
    and eax, [rip + sealed + SEALED_KEY_BITS]
    cmp eax, [rip + sealed + \expected]
    je .Lwritten\@
    ud2
.Lwritten\@:
.endm

// The program may use other keys itself, so only the domain's bits change.
.macro open_key
    xor ecx, ecx
    rdpkru
    and eax, [rip + sealed + SEALED_OTHER_BITS]
    write_pkru SEALED_OPEN
.endm

.macro close_key
    xor ecx, ecx
    rdpkru
    and eax, [rip + sealed + SEALED_OTHER_BITS]
    or eax, [rip + sealed + SEALED_CLOSED]
    write_pkru SEALED_CLOSED
.endm

.macro find_thread register
    mov \register, [rip + thread@gottpoff]
.endm

// Tells unwinders that rbp points into a gate's frame.
.macro describe_gate_frame
    .cfi_def_cfa rbp, 16
    .cfi_offset rip, -8
    .cfi_offset rbp, -16
    .cfi_offset rbx, -24
    .cfi_offset r12, -32
    .cfi_offset r13, -40
    .cfi_offset r14, -48
    .cfi_offset r15, -56
.endm

.macro function name
    .globl \name
    .hidden \name
    .type \name, @function
    .p2align 4
\name:
    .cfi_startproc
.endm

.macro end name
    .cfi_endproc
    .size \name, . - \name
.endm

    .intel_syntax noprefix
    .section .note.GNU-stack, "", @progbits
    .text
