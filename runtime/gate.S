// The outer gate, into the connection domain. A stub jumps here with the gate's number in r11d.
//
//      caller's stack                       protected stack
//     | stack arguments    | --- copied -. |                     |
//     | return address     |             | +---------------------+ <- the thread's top
//     | rbp                | <- rbp      `>| stack arguments     |
//     | rbx, r12 ... r15   |               | return into the gate|
//     | rax, rdx, rcx      |               | the library's frames|
//     +--------------------+ <- thread.caller
//
// A key is open whenever rsp is on its stack, and `thread.level` counts it only then, so a signal
// may arrive between any two instructions.
#include "domain.inc"

function harden_gate
    .cfi_personality 0x1b, outer_personality
    find_thread r10
    cmp byte ptr fs:[r10 + THREAD_LEVEL], LEVEL_OUTSIDE
    jne .Lalready_inside
    push_gate_frame
    cmp qword ptr fs:[r10 + THREAD_CONNECTION_TOP], 0
    je .Lfirst_gate
.Lhas_stack:
    mov fs:[r10 + THREAD_CALLER], rsp
    set_keys SEALED_CONNECTION
    find_thread r12
    mov rsp, fs:[r12 + THREAD_CONNECTION_TOP]
    // This also drops a verdict that belongs to a call which a signal interrupted.
    mov qword ptr fs:[r12 + THREAD_LEVEL], LEVEL_CONNECTION
    load_entry rbx
    // Should this run off the end of the caller's stack, the fault handler ends the loop.
    copy_arguments gate_copy_start, gate_copy_end
    restore_arguments
    mov r13, rdi
    bt rbx, RAISES_BIT
    jc .Lcall_raised
    find_function rbx, ebx
    call_gated outer_return
.Lreturned:
    mov rsi, rbx
    shr rsi, LENT_BIT
    jnz .Llend
.Llent:
    bt rbx, WIDE_RESULT_BIT
    jc .Lwide_result
    bt rbx, PAIR_RESULT_BIT
    mov ebx, 0
    cmovc rbx, rdx
    call clear_registers
.Lcleared:
    mov byte ptr fs:[r12 + THREAD_LEVEL], LEVEL_OUTSIDE
    mov r12, rax
    lea rsp, [rbp - GATE_FRAME_SIZE]
    set_keys SEALED_CLOSED
    mov rax, r12
    mov rdx, rbx
    mov rbx, [rbp - 8]
    mov r12, [rbp - 16]
    mov r13, [rbp - 24]
    .cfi_remember_state
    pop_gate_frame
    ret

.Lalready_inside:
#ifdef MASKED
    // Only the protected stacks have mask shares.
    mov r10, rsp
    sub r10, [rip + sealed + SEALED_STACKS]
    cmp r10, [rip + sealed + SEALED_STACKS_SIZE]
    jb 1f
    cmp r11d, SERVICE_GATES
    jae mask_refuse_stack
1:
#endif
    load_entry r10
    bt r10, RAISES_BIT
    jc .Lraise
    bt r10, LOWERS_BIT
    jc .Llower
.Lsame_level:
#ifdef MASKED
    cmp r11d, SERVICE_GATES
    jb 1f
    load_entry r11
    jmp same_level_call
1:  load_entry r11
#else
    load_entry r11
    mov r10, r11
    shr r10, LENT_BIT
    jnz lending_call
#endif
    find_function r11, r11d
    jmp r11
.Lraise:
    find_thread r10
    cmp byte ptr fs:[r10 + THREAD_LEVEL], LEVEL_LONG_TERM
    jne raising_gate
    jmp .Lsame_level
.Llower:
    find_thread r10
    cmp byte ptr fs:[r10 + THREAD_LEVEL], LEVEL_CONNECTION
    jne lowering_gate
    jmp .Lsame_level
label unknown_gate
    ud2
    .cfi_restore_state

.Lcall_raised:
    call raising_gate
    jmp .Lreturned

.Llend:
    mov rdi, rax
    mov rdx, r13
    call lend_or_wipe
    jmp .Llent

.Lwide_result:
    mov rbx, rdx
    call clear_registers_but_result
    jmp .Lcleared

.Lfirst_gate:
    mov rbx, rdi
    mov r12, rsi
    push r8
    push r9
    push r11
    call_keeping_vectors thread_first_gate
    lea rsp, [rbp - GATE_FRAME_SIZE - 24]
    pop r11
    pop r9
    pop r8
    mov rdi, rbx
    mov rsi, r12
    find_thread r10
    jmp .Lhas_stack
label outer_gate_end
end harden_gate

#ifndef MASKED
// A caller that has the domain open may keep a result for longer than that, so it gets a copy too.
// The table's entry is in r11.
function lending_call
    push_gate_frame
    mov rbx, r11
    and rsp, -16
    copy_arguments
    restore_arguments
    mov r13, rdi
    find_function rbx, ebx
    call r11
    mov rdi, rax
    mov rsi, rbx
    shr rsi, LENT_BIT
    mov rdx, r13
    call lend_or_wipe
    restore_saved_registers
    pop_gate_frame
    ret
end lending_call
#endif

// Clears all that a callee may leave a secret in, except rax. Signal frames and the lazy binder
// would otherwise write it to memory that is less protected.
function clear_registers
    .irp register, ecx, edx, esi, edi, r8d, r9d, r10d, r11d
    xor \register, \register
    .endr
label clear_vectors
    cmp dword ptr [rip + sealed + SEALED_VECTORS], VECTORS_AVX
    jb 2f
    vzeroall
    ja clear_avx512
    ret
label clear_avx512
    .irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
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

#ifndef MASKED
// Keeps xmm0 and xmm1 too.
function clear_registers_but_result
    movups [rsp - 24], xmm0
    movups [rsp - 40], xmm1
    call clear_registers
    movups xmm0, [rsp - 24]
    movups xmm1, [rsp - 40]
    ret
end clear_registers_but_result
#endif

function leave_domains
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
    restore_saved_registers
    mov byte ptr fs:[r10 + THREAD_LEVEL], LEVEL_OUTSIDE
    leave
    set_keys SEALED_CLOSED
    jmp r11
end leave_domains

function close_domains
    set_keys SEALED_CLOSED
    ret
end close_domains

function call_service
    mov r11d, ecx
    jmp harden_gate
end call_service

    .section .data.rel.ro, "aw"
    .p2align 3
label biases
    .quad sealed + SEALED_BIASES
