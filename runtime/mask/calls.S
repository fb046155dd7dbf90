// The links by which masked code calls a function that it cannot name.
//
// Foreign code may save any register in the clear. So it is called behind this frame, with the
// registers that are no arguments zeroed:
//
//     | stack arguments     |   masked
//     | return address      |
//     | rbp                 |   masked  <- rbp
//     | rbx, r12 ... r15    |   masked
//     | scratch registers   |   masked, only for MASK_LINK_CALL_KEEPING
//     | zeros               |   only for a stub, whose gate copies more than the arguments
//     | stack arguments     |   plain
#include "calls.inc"

// Bits above the target's address.
#define IS_STUB 61
#define IS_TAIL 62
#define KEEPS 63

#define KEPT_VECTORS (-96 - 32 * 16)
#define EFAULT 14
// In the last four bytes of a `mask_call`.
#define MARK 0x6b6d0000
#define ANY_ARGUMENTS ((6 | MASK_CALL_VECTORS) << 8)

// The mask is in r10.
.macro hide register, at:vararg
    xor \register, r10
    mov [\at], \register
    mov [\at + MASK_DISTANCE], r10
.endm

.macro recover register, at:vararg
    mov \register, [\at]
    xor \register, [\at + MASK_DISTANCE]
.endm

// DW_CFA_val_expression: the XOR of the words at CFA - `below` and MASK_DISTANCE above that.
.macro describe_hidden number, below
    .cfi_escape 0x16, \number, 14, 0x08, \below, 0x1c, 0x12, 0x06, 0x16, 0x0c, MASK_DISTANCE & 0xff, \
        MASK_DISTANCE >> 8 & 0xff, MASK_DISTANCE >> 16 & 0xff, MASK_DISTANCE >> 24, 0x22, 0x06, 0x27
.endm

// r14d counts the arguments, and r10 is 0.
.macro zero_unless_argument register, position
    cmp r14d, \position
    cmovbe \register, r10
.endm

function mask_link_jump
    resolve .Ltail, .Ltail_to_stub
.Ltail_to_stub:
    bts r11, IS_STUB
.Ltail:
    bts r11, IS_TAIL
    jmp foreign_call
end mask_link_jump

function mask_link_keeping
    xor r10, fs:[MASK_PAD_16]
    mov [rsp - 56], r10
    mov r10, fs:[MASK_PAD_16]
    mov [rsp - 56 + MASK_DISTANCE], r10
    hide r11, rsp - 64
    mov r10, [rsp]
    movsxd r11, dword ptr [r10 + 10]
    lea r11, [r10 + r11 + 14]
    bts r11, KEEPS
    bts r11, IS_STUB
    jmp foreign_call
end mask_link_keeping

function mask_link_call
    resolve foreign_call, .Lcall_stub
.Lcall_stub:
    bts r11, IS_STUB
foreign_call:
    mov r10, fs:[MASK_PAD_16]
    hide rbp, rsp - 8
    lea rbp, [rsp - 8]
    .cfi_def_cfa rbp, 16
    describe_hidden 6, 16
    sub rsp, 64
    hide rbx, rbp - 8
    hide r12, rbp - 16
    hide r13, rbp - 24
    hide r14, rbp - 32
    hide r15, rbp - 40
    describe_hidden 3, 24
    describe_hidden 12, 32
    describe_hidden 13, 40
    describe_hidden 14, 48
    describe_hidden 15, 56
    mov r12, r11
    shl r11, 8
    shr r11, 8

    // The `mask_call` goes to r13d.
    mov r14, [rbp + 8]
    lea r15, [rip + admitted_return]
    cmp r14, r15
    je .Ldiverted
.Lread_mark:
    mov r13d, [r14 + 3]
    xor r13d, MARK
    mov r14d, [r14]
    xor r14d, 0x801f0f
    shl r14d, 8
    mov r15d, r13d
    shr r15d, 16
    or r14d, r15d
    mov r14d, ANY_ARGUMENTS
    cmovnz r13d, r14d
    test r13d, MASK_CALL_IN_GATE << 8
    jnz .Lask_gate
.Lhas_mark:
    mov r14d, r13d
    shr r14d, 8
    and r14d, 7
    test r12, r12
    js .Lkeep
    xor r10d, r10d
    bt r12, IS_TAIL
    jc .Lvector_arguments
    zero_unless_argument rdx, 2
    test r13d, MASK_CALL_VECTORS << 8
    jnz .Lvector_arguments
    xor eax, eax
    vzeroupper
    zero_vectors 0, 1
.Lno_vector_arguments:
    zero_vectors 2, 3, 4, 5, 6, 7
.Lvector_arguments:
    vmovdqu xmm15, fs:[MASK_PAD_16]
    advance_pad
    vmovdqu fs:[MASK_PAD_16], xmm15
    zero_vectors 8, 9, 10, 11, 12, 13, 14, 15
    cmp dword ptr [rip + sealed + SEALED_VECTORS], VECTORS_AVX512
    jne 1f
    call clear_avx512
1:  bt r12, IS_TAIL
    jc 2f
    zero_unless_argument rdi, 0
    zero_unless_argument rsi, 1
    zero_unless_argument rcx, 3
    zero_unless_argument r8, 4
    zero_unless_argument r9, 5
2:  and rsp, -16
    bt r12, IS_STUB
    jc .Lpad
.Lpadded:
    movzx r13d, r13b
    test r13d, r13d
    jnz .Lunmask_arguments
.Lcall:
    mov r15, [rip + masking + MASKING_ERRNO_OFFSET]
    mov ebx, fs:[r15]
    call r11
label foreign_return
    cmp dword ptr fs:[r15], EFAULT
    je .Lbad_address
.Lreturned:
    catch_up
    test r12, r12
    js .Lrestore
.Lrestored:
    recover rbx, rbp - 8
    recover r12, rbp - 16
    recover r13, rbp - 24
    recover r14, rbp - 32
    recover r15, rbp - 40
    .cfi_remember_state
    lea rsp, [rbp + 8]
    .cfi_def_cfa rsp, 8
    recover rbp, rsp - 8
    .irp register, rbp, rbx, r12, r13, r14, r15
    .cfi_restore \register
    .endr
    ret
    .cfi_restore_state

.Ldiverted:
    find_thread r14
    mov r14, fs:[r14 + THREAD_DIVERTED_RETURN]
    jmp .Lread_mark

    // A tail jump has put back the gate's rbx, which is its entry in the table.
.Lask_gate:
    xor rbx, r10
    bt rbx, NO_ARGUMENTS_BIT
    jc .Lhas_mark
    mov r13b, FEW_ARGUMENT_BYTES / 8
    bt rbx, MANY_ARGUMENTS_BIT
    jnc .Lhas_mark
    mov r13b, MANY_ARGUMENT_BYTES / 8
    jmp .Lhas_mark

.Lpad:
    sub rsp, MANY_ARGUMENT_BYTES
    mov ebx, MANY_ARGUMENT_BYTES
1:  .irp below, 32, 64, 96, 128
    vmovdqu [rsp + rbx - \below], ymm15
    .endr
    add ebx, -128
    jnz 1b
    jmp .Lpadded

.Lunmask_arguments:
    test r13b, 1
    jz 1f
    push 0
1:  recover rbx, rbp + 8 + 8 * r13
    push rbx
    dec r13d
    jnz 1b
    jmp .Lcall

    // The registers of the result go through as they are, since the callee may leave them alone.
.Lkeep:
    lea rsp, [rbp + KEPT_VECTORS]
    .irp place, "rcx, rbp - 64", "rsi, rbp - 72", "rdi, rbp - 80", "r8, rbp - 88", "r9, rbp - 96"
    hide \place
    recover \place
    .endr
    vpxor ymm15, ymm15, fs:[MASK_PAD_32]
    vmovdqu [rsp + 32 * 15], ymm15
    vmovdqu ymm15, fs:[MASK_PAD_32]
    vmovdqu [rsp + 32 * 15 + MASK_DISTANCE], ymm15
    .irp n, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14
    vpxor ymm\n, ymm\n, ymm15
    vmovdqu [rsp + 32 * \n], ymm\n
    vmovdqu [rsp + 32 * \n + MASK_DISTANCE], ymm15
    vpxor ymm\n, ymm\n, ymm15
    .endr
    advance_pad
    vinserti128 ymm15, ymm15, xmm15, 1
    vmovdqu fs:[MASK_PAD_32], ymm15
    xor r10d, r10d
    test r13d, MASK_CALL_VECTORS << 8
    jz .Lno_vector_arguments
    jmp .Lvector_arguments

.Lrestore:
    recover r10, rbp - 48
    recover r11, rbp - 56
    .irp place, "rcx, rbp - 64", "rsi, rbp - 72", "rdi, rbp - 80", "r8, rbp - 88", "r9, rbp - 96"
    recover \place
    .endr
    .irp n, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    vmovdqu ymm\n, [rbp + KEPT_VECTORS + 32 * \n]
    vpxor ymm\n, ymm\n, [rbp + KEPT_VECTORS + 32 * \n + MASK_DISTANCE]
    .endr
    jmp .Lrestored

.Lbad_address:
    cmp ebx, EFAULT
    je .Lreturned
    mov edi, STOP_BAD_ADDRESS
    mov rsi, [rbp + 8]
    dec rsi
    call mask_stop
end mask_link_call
