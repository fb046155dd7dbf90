// Macros for the code that opens and closes the domains.
#include "checked_write.inc"
#include "layout.h"
#include "mask/layout.h"

// Writes eax, with the domains' bits of a level's state: CLOSED, CONNECTION or OPEN. The program may
// use other keys itself, so their bits stay.
.macro write_pkru state
    and eax, [rip + sealed + SEALED_OTHER_BITS]
    or eax, [rip + sealed + \state]
    checked_write sealed+SEALED_KEY_BITS, sealed+\state
.endm

.macro if_keys label
    cmp byte ptr [rip + sealed + SEALED_USES_PERMISSIONS], 0
    je \label
.endm

// Clobbers eax, ecx and edx, and without keys what lies below rsp.
.macro set_keys state
    if_keys .Lkeys\@
    mov eax, [rip + sealed + \state]
    call hold_level
    jmp .Lset\@
.Lkeys\@:
    xor ecx, ecx
    rdpkru
    write_pkru \state
.Lset\@:
.endm

.macro find_thread register
    mov \register, [rip + thread@gottpoff]
.endm

// Loads the table's entry for the gate whose number is in r11d. Clobbers r10.
.macro load_entry entry
    cmp r11d, [rip + sealed + SEALED_GATE_COUNT]
    jae unknown_gate
    mov r11d, r11d
    mov r10, [rip + sealed + SEALED_GATES]
    mov \entry, [r10 + 8 * r11]
.endm

// Leaves the table entry's function in r11, given the entry in \entry. Clobbers r10.
.macro find_function entry, entry32
    mov r10, \entry
    shr r10, 32
    movzx r10d, r10b
    mov r11d, \entry32
    shl r10d, 3
    add r10, [rip + biases]
    add r11, [r10]
.endm

// A frame that rbp points to, as a compiler would make it.
.macro push_frame
    push rbp
    .cfi_def_cfa_offset 16
    .cfi_offset rbp, -16
    mov rbp, rsp
    .cfi_def_cfa_register rbp
.endm

.macro pop_frame
    leave
    .cfi_def_cfa rsp, 8
    .cfi_restore rbp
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

// Builds a `gate_frame`. All is saved, so that a domain can be left without returning through it.
.macro push_gate_frame
    push_frame
    push rbx
    push r12
    push r13
    push r14
    push r15
    describe_gate_frame
    push rax
    push rdx
    push rcx
.endm

.macro restore_arguments
    mov rax, [rbp - 48]
    mov rdx, [rbp - 56]
    mov rcx, [rbp - 64]
.endm

// Calls a C function, and keeps the vector arguments. Leaves rsp lower, by an unknown amount.
.macro call_keeping_vectors function
    add rsp, -128
    and rsp, -16
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movaps [rsp + 16 * \n], xmm\n
    .endr
    call \function
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movaps xmm\n, [rsp + 16 * \n]
    .endr
.endm

.macro restore_saved_registers
    mov rbx, [rbp - 8]
    mov r12, [rbp - 16]
    mov r13, [rbp - 24]
    mov r14, [rbp - 32]
    mov r15, [rbp - 40]
.endm

.macro pop_gate_frame
    pop_frame
    .irp register, rbx, r12, r13, r14, r15
    .cfi_restore \register
    .endr
.endm

// Copies the caller's stack arguments to the new stack, given the table entry in rbx. The loop lies
// between the two labels, if they are given. Clobbers rax, rcx and xmm8.
.macro copy_arguments start, end
    mov ecx, FEW_ARGUMENT_BYTES
    mov eax, MANY_ARGUMENT_BYTES
    bt rbx, MANY_ARGUMENTS_BIT
    cmovc ecx, eax
    sub rsp, rcx
    xor eax, eax
    .ifnb \start
    label \start
    .endif
.Lcopy\@:
    .irp offset, 0, 16, 32, 48, 64, 80, 96, 112
    movups xmm8, [rbp + 16 + rax + \offset]
    movaps [rsp + rax + \offset], xmm8
    .endr
    sub eax, -128
    cmp eax, ecx
    jb .Lcopy\@
    .ifnb \end
    label \end
    .endif
#ifdef MASKED
    // With zeros for mask shares, masked code reads the same bytes.
    pxor xmm8, xmm8
.Lzero\@:
    .irp below, 16, 32, 48, 64, 80, 96, 112, 128
    movaps [rsp + rcx - \below + MASK_DISTANCE], xmm8
    .endr
    add ecx, -128
    jnz .Lzero\@
#endif
.endm

// Calls the function at r11 inside a domain, given the table entry in rbx.
.macro call_gated return
#ifdef MASKED
    call mask_enter
    label \return
    .byte 0x0f, 0x1f, 0x80, 0, 6 | MASK_CALL_VECTORS | MASK_CALL_IN_GATE, 'm', 'k'
#else
    call r11
    label \return
#endif
.endm

.macro label name
    .globl \name
    .hidden \name
\name:
.endm

.macro function name
    .type \name, @function
    .p2align 4
    label \name
    .cfi_startproc
.endm

.macro end name
    .cfi_endproc
    .size \name, . - \name
.endm

    // The linker would otherwise name local symbols' file after the compiler's temporary one.
    .file __BASE_FILE__
    .intel_syntax noprefix
    .section .note.GNU-stack, "", @progbits
    .text

// The two operations of a macro that lists registers and their places.
.macro save move, register, place:vararg
    \move [\place], \register
.endm

.macro load move, register, place:vararg
    \move \register, [\place]
.endm
