// What the kernel calls for every signal that has a handler.
//
// A handler starts with the key closed. If the signal arrived inside the domain, the kernel has
// put the interrupted registers on the protected stack, and the first push would fault. So this
// opens the key before touching the stack, moves to the stack of the gate's caller, and runs the
// program's handler there with the key closed and no secret in sight.
#include "domain.inc"

// Jumps to \label if \address is on a protected stack. Clobbers rax.
.macro if_protected address, label
    mov rax, \address
    sub rax, [rip + sealed + SEALED_STACKS]
    cmp rax, [rip + sealed + SEALED_STACKS_SIZE]
    jb \label
.endm

// Installed for SIGSEGV while the program has no handler, so that violations are reported.
function default_signal_entry
    xor r8d, r8d
    jmp .Lentry
end default_signal_entry

function signal_entry
    mov r8d, 1
.Lentry:
    if_protected rsp, .Linside
    if_protected [rdx + UCONTEXT_RSP], .Linside
    mov ecx, r8d
    jmp signal_outside

.Linside:
    .cfi_undefined rip
    mov r12d, edi
    mov r13d, r8d
    .irp register, ebx, ebp, r9d, r10d, r11d, r14d, r15d
    xor \register, \register
    .endr
    open_key
    if_protected rsp, .Lframe_is_protected
    // The handler asked for an alternate stack. It runs there, but the frame may not stay.
    mov r14, rsp
    mov rdi, rsp
    and rsp, -16
    call signal_move_frame
    mov rsp, rax
.Lframe_is_protected:
    mov rbx, rsp
    find_thread r15
    push qword ptr fs:[r15 + THREAD_INSIDE]
    push qword ptr fs:[r15 + THREAD_TOP]
    push qword ptr fs:[r15 + THREAD_CALLER]
    mov rdx, fs:[r15 + THREAD_TOP]
    mov fs:[r15 + THREAD_TOP], rsp
    mov byte ptr fs:[r15 + THREAD_INSIDE], 0
    mov rbp, fs:[r15 + THREAD_CALLER]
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
    mov ecx, r12d
    call signal_leave_domain
    test al, al
    jz .Lhandled
    call clear_registers
    close_key
    mov rdi, rsp
    mov esi, r12d
    mov edx, r13d
    call signal_run_handler
    open_key
    mov rdi, rsp
    mov rsi, rbx
    call signal_resume_domain
.Lhandled:
    .cfi_undefined rip
    // Until this is restored, a second signal would run its handler below a stale caller.
    mov rax, [rbx - 24]
    mov fs:[r15 + THREAD_CALLER], rax
    lea rsp, [rbx - 16]
    pop qword ptr fs:[r15 + THREAD_TOP]
    pop qword ptr fs:[r15 + THREAD_INSIDE]
    // Having opened the key, this can only return through a frame on a protected stack.
    if_protected rsp, .Lreturn
    ud2
.Lreturn:
    ret
end signal_entry
