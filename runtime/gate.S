// The gate into the domain. A library's stub jumps here with the gate's number in r11d.
//
//      caller's stack                       protected stack
//     | stack arguments    | --- copied -. |                     |
//     | return address     |             | +---------------------+ <- thread.top
//     | rbp                | <- rbp      `>| stack arguments     |
//     | rbx, r12 ... r15   |               | return into the gate|
//     | rax, rdx, rcx      |               | the library's frames|
//     +--------------------+ <- thread.caller
//
// The key is open whenever rsp is on the protected stack, and `thread.inside` is set only then,
// so a signal may arrive between any two instructions.
#include "domain.inc"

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

.macro load_entry entry
    cmp r11d, [rip + sealed + SEALED_GATE_COUNT]
    jae .Lunknown_gate
    mov r11d, r11d
    mov r10, [rip + sealed + SEALED_GATES]
    mov \entry, [r10 + 8 * r11]
.endm

function harden_gate
    .cfi_personality 0x1b, gate_personality
    find_thread r10
    cmp byte ptr fs:[r10 + THREAD_INSIDE], 0
    jne .Lalready_inside
    push rbp
    .cfi_def_cfa_offset 16
    .cfi_offset rbp, -16
    mov rbp, rsp
    .cfi_def_cfa_register rbp
    // All of these are saved so that the domain can be left without returning through it.
    push rbx
    push r12
    push r13
    push r14
    push r15
    describe_gate_frame
    push rax
    push rdx
    push rcx
    cmp qword ptr fs:[r10 + THREAD_TOP], 0
    je .Lfirst_gate
.Lhas_stack:
    mov fs:[r10 + THREAD_CALLER], rsp
    open_key
    find_thread r12
    mov rsp, fs:[r12 + THREAD_TOP]
    // This also drops a verdict that belongs to a call which a signal interrupted.
    mov qword ptr fs:[r12 + THREAD_INSIDE], 1
    load_entry rbx

    mov ecx, FEW_ARGUMENT_BYTES
    mov eax, MANY_ARGUMENT_BYTES
    bt rbx, MANY_ARGUMENTS_BIT
    cmovc ecx, eax
    sub rsp, rcx
    xor eax, eax
    // Should this run off the end of the caller's stack, the fault handler ends the loop.
    .globl gate_copy_start, gate_copy_end
    .hidden gate_copy_start, gate_copy_end
gate_copy_start:
    .irp offset, 0, 16, 32, 48, 64, 80, 96, 112
    movups xmm8, [rbp + 16 + rax + \offset]
    movaps [rsp + rax + \offset], xmm8
    .endr
    sub eax, -128
    cmp eax, ecx
    jb gate_copy_start
gate_copy_end:

    find_function rbx, ebx
    mov rax, [rbp - 48]
    mov rdx, [rbp - 56]
    mov rcx, [rbp - 64]
    call r11

    mov rsi, rbx
    shr rsi, LENT_BIT
    jnz .Llend
.Llent:
    bt rbx, WIDE_RESULT_BIT
    jc .Lwide_result
    call clear_registers
    xor ebx, ebx
.Lcleared:
    mov byte ptr fs:[r12 + THREAD_INSIDE], 0
    mov r12, rax
    lea rsp, [rbp - GATE_FRAME_SIZE]
    close_key
    mov rax, r12
    mov rdx, rbx
    mov rbx, [rbp - 8]
    mov r12, [rbp - 16]
    .cfi_remember_state
    leave
    .cfi_def_cfa rsp, 8
    .irp register, rbp, rbx, r12, r13, r14, r15
    .cfi_restore \register
    .endr
    ret

.Lalready_inside:
    load_entry r11
    find_function r11, r11d
    jmp r11
.Lunknown_gate:
    ud2
    .cfi_restore_state

.Llend:
    mov rdi, rax
    call heap_lend
    jmp .Llent

.Lwide_result:
    mov rbx, rdx
    movaps [rsp], xmm0
    movaps [rsp + 16], xmm1
    call clear_registers
    movaps xmm0, [rsp]
    movaps xmm1, [rsp + 16]
    jmp .Lcleared

.Lfirst_gate:
    mov rbx, rdi
    mov r12, rsi
    push r8
    push r9
    push r11
    add rsp, -128
    and rsp, -16
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movaps [rsp + 16 * \n], xmm\n
    .endr
    call thread_first_gate
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movaps xmm\n, [rsp + 16 * \n]
    .endr
    lea rsp, [rbp - GATE_FRAME_SIZE - 24]
    pop r11
    pop r9
    pop r8
    mov rdi, rbx
    mov rsi, r12
    find_thread r10
    jmp .Lhas_stack
end harden_gate

// Clears all that a callee may leave a secret in, except rax. Signal frames and the lazy binder
// would otherwise write it to ordinary memory.
function clear_registers
    .irp register, ecx, edx, esi, edi, r8d, r9d, r10d, r11d
    xor \register, \register
    .endr
    cmp dword ptr [rip + sealed + SEALED_VECTORS], VECTORS_AVX
    jb 2f
    vzeroall
    ja 1f
    ret
1:  .irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
    vpxord xmm\n, xmm\n, xmm\n
    .endr
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    kxorw k\n, k\n, k\n
    .endr
    ret
2:  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    pxor xmm\n, xmm\n
    .endr
    ret
end clear_registers

function leave_domain
    mov r13, rdi
    mov r14, rsi
    mov r15, rdx
    .cfi_undefined rip
    call clear_registers
    mov rdi, r13
    mov rsi, r14
    mov r11, r15
    find_thread r10
    mov rbp, fs:[r10 + THREAD_CALLER]
    add rbp, GATE_FRAME_SIZE
    mov rbx, [rbp - 8]
    mov r12, [rbp - 16]
    mov r13, [rbp - 24]
    mov r14, [rbp - 32]
    mov r15, [rbp - 40]
    mov byte ptr fs:[r10 + THREAD_INSIDE], 0
    leave
    close_key
    jmp r11
end leave_domain

function close_domain
    close_key
    ret
end close_domain

function call_service
    xor r11d, r11d
    jmp harden_gate
end call_service

    .section .data.rel.ro, "aw"
    .p2align 3
biases:
    .quad sealed + SEALED_BIASES
