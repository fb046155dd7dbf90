// What the kernel calls for every signal that has a handler.
//
// A handler starts with the keys closed. If the signal arrived inside a domain, the kernel has put
// the interrupted registers on a protected stack, and the first push would fault. So this opens the
// keys before touching the stack, moves to the stack of the outer gate's caller, and runs the
// program's handler there with the keys closed and no secret in sight.
#include "domain.inc"

// Jumps to \label if \address is on a protected stack. Clobbers rax.
.macro if_protected address, label
    mov rax, \address
    sub rax, [rip + sealed + SEALED_STACKS]
    cmp rax, [rip + sealed + SEALED_STACKS_SIZE]
    jb \label
.endm

// Sets al if the signal whose frame is at rsp was the runtime's own business. An unwinder gets from
// here to the interrupted code.
.macro mend
    mov rbx, rsp
    .cfi_def_cfa rbx, 8
    .cfi_offset rip, -8
    and rsp, -16
    mov rdi, rbx
    mov esi, r12d
    call faults_mend
    mov rsp, rbx
.endm

// Without keys, the kernel neither saves nor restores what is open. These do, in the frame at rsp.
.macro save_held
    if_keys .Lsaved\@
    find_thread rax
    mov eax, fs:[rax + THREAD_HELD]
    mov [rsp + FRAME_HELD], rax
.Lsaved\@:
.endm

.macro return_from_signal
    if_keys .Lrestored\@
    mov eax, [rsp + FRAME_HELD]
    call hold_level
.Lrestored\@:
    ret
.endm

// Installed for the signals that the runtime watches, while the program has no handler for them.
function default_signal_entry
    xor r8d, r8d
    jmp .Lentry
end default_signal_entry

function signal_entry
    mov r8d, 1
.Lentry:
    // Returning from the signal restores every register.
    mov r12d, edi
    mov r13d, r8d
    // Under a sandbox, the program's stacks have a key too.
    mov r14d, [rip + sealed + SEALED_PROGRAM_BITS]
    test r14d, r14d
    jz 1f
    not r14d
    mov r15, rdx
    xor ecx, ecx
    rdpkru
    and eax, r14d
    write_pkru SEALED_CLOSED
    mov rdx, r15
1:  find_thread rax
    mov eax, fs:[rax + THREAD_DELIVERING]
    test eax, eax
    jz 1f
    mov edi, eax
    mov r12d, eax
    mov r13d, 1
1:  save_held
    if_protected rsp, .Linside
    if_protected [rdx + UCONTEXT_RSP], .Linside
    cmp edi, SIGNAL_FAULT
    je .Lwatched
    cmp edi, SIGNAL_TRAP
    je .Lwatched
.Loutside:
    mov rdi, rsp
    mov esi, r12d
    mov edx, r13d
    jmp signal_outside

.Lwatched:
    set_keys SEALED_OPEN
    mend
    .cfi_def_cfa rsp, 8
    mov r14d, eax
    set_keys SEALED_CLOSED
    test r14b, r14b
    jz .Loutside
    return_from_signal

.Linside:
    .cfi_undefined rip
    .irp register, ebx, ebp, r9d, r10d, r11d, r14d, r15d
    xor \register, \register
    .endr
    set_keys SEALED_OPEN
    if_protected rsp, .Lframe_is_protected
    // The handler asked for an alternate stack. It runs there, but the frame may not stay.
    mov r14, rsp
    mov rdi, rsp
    and rsp, -16
    call signal_move_frame
    mov rsp, rax
.Lframe_is_protected:
    mend
    .cfi_undefined rip
#ifdef MASKED
    push r14
    push r13
    push r12
    mov rdi, rbx
    mov rsi, rsp
    movzx edx, al
    call mask_hold_signal
    pop r12
    pop r13
    pop r14
#endif
    test al, al
    jnz .Lhandled
    sub rsp, SUSPENSION_SIZE
    and rsp, -16
    mov r15, rsp
    mov rdi, r15
    call signal_suspend
    mov rbp, rax
    test r14, r14
    cmovz r14, rbp
    lea rax, [r14 - RED_ZONE - INTERRUPTION_SIZE]
    and rax, -16
    mov rsp, rax
    // To an unwinder in the handler, the gate's caller is the next frame.
    add rbp, GATE_FRAME_SIZE
    describe_gate_frame

    mov rdi, rsp
    mov rsi, rbx
    mov edx, r12d
    call signal_leave_domain
    call clear_registers
    set_keys SEALED_CLOSED
    mov rdi, rsp
    mov esi, r12d
    mov edx, r13d
    call signal_run_handler
    set_keys SEALED_OPEN
    mov rdi, rsp
    mov rsi, rbx
    call signal_return_to_domain
    .cfi_undefined rip
    mov rsp, r15
    mov rdi, r15
    call signal_resume
    mov rsp, rbx
.Lhandled:
    // Having opened the keys, this can only return through a frame on a protected stack.
    if_protected rsp, .Lreturn
    ud2
.Lreturn:
    return_from_signal
end signal_entry
