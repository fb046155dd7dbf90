// The gates between the two domains, which `harden_gate` leads to.
//
// Each builds the outer gate's frame on the stack that it leaves, and below it a `crossing`, so that
// a gate in the other direction carries on from there. They stand between functions of one library,
// so rdx always counts as part of the result.
#include "domain.inc"

.macro push_crossing top
    push_gate_frame
    find_thread r12
    push qword ptr fs:[r12 + \top]
    push qword ptr fs:[r12 + THREAD_CROSSING]
    mov fs:[r12 + \top], rsp
    mov fs:[r12 + THREAD_CROSSING], rsp
.endm

.macro pop_crossing top
    pop qword ptr fs:[r12 + THREAD_CROSSING]
    pop qword ptr fs:[r12 + \top]
.endm

.macro find_crossing_frame
    find_thread r12
    mov rbp, fs:[r12 + THREAD_CROSSING]
    add rbp, INNER_FRAME_SIZE
.endm

// From the long-term stack back to the frame in rbp.
.macro return_down
    mov byte ptr fs:[r12 + THREAD_LEVEL], LEVEL_CONNECTION
    lea rsp, [rbp - INNER_FRAME_SIZE]
    set_keys SEALED_CONNECTION
    pop_crossing THREAD_CONNECTION_TOP
.endm

// Having opened the key, this trusts no register, and returns only to the newest crossing.
.macro return_up
    set_keys SEALED_OPEN
    find_crossing_frame
    lea rsp, [rbp - INNER_FRAME_SIZE]
    mov byte ptr fs:[r12 + THREAD_LEVEL], LEVEL_LONG_TERM
    pop_crossing THREAD_LONG_TERM_TOP
.endm

.macro return_result
    mov rax, r13
    mov rdx, r14
    restore_saved_registers
    pop_gate_frame
    ret
.endm

function raising_gate
    .cfi_personality 0x1b, raising_personality
    push_crossing THREAD_CONNECTION_TOP
    set_keys SEALED_OPEN
    find_thread r12
    mov rsp, fs:[r12 + THREAD_LONG_TERM_TOP]
    and rsp, -16
    mov byte ptr fs:[r12 + THREAD_LEVEL], LEVEL_LONG_TERM
    load_entry rbx
    copy_arguments
    find_function rbx, ebx
    restore_arguments
    call_gated raised_return
    mov r13, rax
    mov r14, rdx
    bt rbx, WIDE_RESULT_BIT
    jc .Lwide_result
    call clear_registers
.Lcleared:
    return_down
    .cfi_remember_state
    return_result
    .cfi_restore_state
.Lwide_result:
    call clear_registers_but_result
    jmp .Lcleared
end raising_gate

function lowering_gate
    .cfi_personality 0x1b, lowering_personality
    push_crossing THREAD_LONG_TERM_TOP
    load_entry rbx
    // Of the vector registers, the callee gets only those that may hold arguments.
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movups [rsp - RED_ZONE + 16 * \n], xmm\n
    .endr
    lea rsp, [rsp - RED_ZONE]
    call clear_vectors
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movups xmm\n, [rsp + 16 * \n]
    .endr
    mov r13, [rbp - 48]
    mov r14, [rbp - 56]
    mov r15, [rbp - 64]
    mov rsp, fs:[r12 + THREAD_CONNECTION_TOP]
    and rsp, -16
    // What lies above the arguments is the caller's own, so a copy is made only if it is needed.
    bt rbx, NO_ARGUMENTS_BIT
    jc .Lcopied
    copy_arguments
.Lcopied:
    mov byte ptr fs:[r12 + THREAD_LEVEL], LEVEL_CONNECTION
    set_keys SEALED_CONNECTION
    find_function rbx, ebx
    mov rax, r13
    mov rdx, r14
    mov rcx, r15
    call_gated lowered_return
    mov r13, rax
    mov r14, rdx
    return_up
    return_result
end lowering_gate

function leave_raised
    .cfi_undefined rip
    mov r13, rdi
    mov r14, rsi
    call clear_registers
    find_crossing_frame
    return_down
.Lresume:
    mov rdi, r13
    mov r11, r14
    restore_saved_registers
    leave
    jmp r11
end leave_raised

// The function is found again once the key is open, so that this leads nowhere else.
function leave_lowered
    .cfi_undefined rip
    mov r13, rdi
    return_up
    call find_resume
    mov r14, rax
    jmp .Lresume
end leave_lowered

function call_lowered
    .cfi_undefined rip
    mov r13, rdi
    mov r14, rsi
    mov r15, rdx
    mov rbx, rcx
    call clear_registers
    find_thread r12
    mov byte ptr fs:[r12 + THREAD_LEVEL], LEVEL_CONNECTION
    and rbx, -16
    mov rsp, rbx
    set_keys SEALED_CONNECTION
    mov rdi, r13
    mov rsi, r14
    call r15
end call_lowered

// Where a call returns in which `admission.c` opened the long-term key.
function admission_ends
    .cfi_undefined rip
    nop // An unwinder looks up the byte before a return address.
label admitted_return
    find_thread r10
    push qword ptr fs:[r10 + THREAD_DIVERTED_RETURN]
    push rax
    push rdx
    call clear_registers_but_result
    set_keys SEALED_CONNECTION
    pop rdx
    pop rax
    ret
end admission_ends
