// The ways between masked code and the rest: the links for calls, and what the gates call.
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
#include "../domain.inc"
#include "layout.h"
#include "offsets.h"

// Bits above the target's address.
#define IS_STUB 61
#define IS_TAIL 62
#define KEEPS 63

#define KEPT_VECTORS (-96 - 32 * 16)
#define EFAULT 14
// In the last four bytes of a `mask_call`.
#define MARK 0x6b6d0000
#define ANY_ARGUMENTS ((6 | MASK_CALL_VECTORS) << 8)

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

// r14d counts the arguments, and r10 is 0.
.macro zero_unless_argument register, position
    cmp r14d, \position
    cmovbe \register, r10
.endm

.macro zero_vectors numbers:vararg
    .irp n, \numbers
    vpxor xmm\n, xmm\n, xmm\n
    .endr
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

// What a gate calls in place of the function at r11, on a protected stack.
function mask_enter
    catch_up
    resolve .Lunmasked, .Lunmasked
.Lunmasked:
    jmp r11
end mask_enter

// Unmasked code calls masked code that needs no other level. The table's entry is in r11.
function same_level_call
    push_gate_frame
    mov rbx, r11
    and rsp, -16
    // What may be arguments is mostly stale, and may be secret, so its copy gets a mask.
    mov ecx, FEW_ARGUMENT_BYTES
    mov eax, MANY_ARGUMENT_BYTES
    bt rbx, MANY_ARGUMENTS_BIT
    cmovc ecx, eax
    sub rsp, rcx
    vmovdqu xmm15, fs:[MASK_PAD_16]
2:  vpxor xmm8, xmm15, [rbp + rcx]
    vmovdqa [rsp + rcx - 16], xmm8
    vmovdqa [rsp + rcx - 16 + MASK_DISTANCE], xmm15
    sub ecx, 16
    jnz 2b
    advance_pad
    vmovdqu fs:[MASK_PAD_16], xmm15
    restore_arguments
    mov r13, rdi
    find_function rbx, ebx
    call_gated same_level_return
    mov r12, rdx
    mov rsi, rbx
    shr rsi, LENT_BIT
    jz 1f
    mov rdi, rax
    mov rdx, r13
    call lend_or_wipe
1:  call clear_registers_but_result
    mov rdx, r12
    restore_saved_registers
    pop_gate_frame
    ret
end same_level_call

// Like that of `gate.S`, but xmm0 and xmm1 never reach memory.
function clear_registers_but_result
    .irp register, ecx, edx, esi, edi, r8d, r9d, r10d, r11d
    xor \register, \register
    .endr
    vzeroupper
    zero_vectors 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    cmp dword ptr [rip + sealed + SEALED_VECTORS], VECTORS_AVX512
    je clear_avx512
    ret
end clear_registers_but_result

// Keeps arguments and results. It runs once for each fork, and for the second thread.
function catch_up_keeping
    push_gate_frame
    .irp register, rsi, rdi, r8, r9, r11
    push \register
    .endr
    add rsp, -128
    and rsp, -16
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movaps [rsp + 16 * \n], xmm\n
    .endr
    call mask_catch_up
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movaps xmm\n, [rsp + 16 * \n]
    .endr
    lea rsp, [rbp - GATE_FRAME_SIZE - 40]
    .irp register, r11, r9, r8, rdi, rsi
    pop \register
    .endr
    restore_arguments
    pop_gate_frame
    ret
end catch_up_keeping

function mask_link_stop
    cld
    mov edi, r11d
    mov rsi, [rsp]
    dec rsi
.Lstop:
    .cfi_remember_state
    mov rbx, rsp
    .cfi_def_cfa_register rbx
    and rsp, -16
    call mask_stop
    .cfi_restore_state
no_copy:
    mov edi, STOP_NO_COPY
    mov rsi, r11
    jmp .Lstop
label mask_refuse_stack
    mov r11d, STOP_OFF_STACK
    jmp mask_link_stop
label mask_refuse_coroutine
    mov r11d, STOP_COROUTINE
    jmp mask_link_stop
end mask_link_stop
