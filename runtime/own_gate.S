// The gates in a program's own code. A stub jumps here with a word, laid out as `layout.h` says, 16
// bytes below the return address.
//
// A compiler may keep values in any register across a call to a function that it can see through.
// So all are put back afterwards, but for those of the result, and that also covers up what the
// callee left in them.
//
//     | return address      |
//     | rbp                 | <- rbp
//     | the word            |
//     | rax, r10, r11       |
//     | r9 ... rdi          | <- ARGUMENTS
//     | xmm15 ... xmm0      | <- VECTORS
//     | stack arguments     |
#include "domain.inc"

#define WORD_AT rbp - 8
#define ARGUMENTS rbp - 80
#define VECTORS rbp - 336

.macro move_saved operation
    \operation mov, rcx, ARGUMENTS+24
    \operation mov, rdi, ARGUMENTS
    \operation mov, rsi, ARGUMENTS+8
    \operation mov, r8, ARGUMENTS+32
    \operation mov, r9, ARGUMENTS+40
    \operation mov, r10, rbp-24
    \operation mov, r11, rbp-32
    .irp n, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    \operation movups, xmm\n, VECTORS+16*\n
    .endr
.endm

.macro move_results operation
    \operation mov, rax, rbp-16
    \operation mov, rdx, ARGUMENTS+16
    \operation movups, xmm0, VECTORS
    \operation movups, xmm1, VECTORS+16
.endm

function own_gate
    push_frame
    lea rsp, [VECTORS]
    and rsp, -16
    move_saved save
    move_results save
    test dword ptr [WORD_AT], OWN_CHECKED_MASK
    jnz .Lchoose
.Lchosen:
    test dword ptr [WORD_AT], OWN_FEW_ARGUMENTS | OWN_MANY_ARGUMENTS
    jnz .Lcopy
.Lcopied:
    mov r11d, [WORD_AT]
    mov r10d, r11d
    and r11d, OWN_NUMBER_MASK
    shr r10d, OWN_KIND_BIT
    and r10d, 3
    lea rax, [rip + routes]
    mov r10, [rax + 8 * r10]
    mov rax, [rbp - 16]
    call r10
label own_return
    test dword ptr [WORD_AT], OWN_POOL
    jnz .Lpiece
.Lreplaced:
    move_saved load
    test dword ptr [WORD_AT], OWN_KEEPS_VECTORS
    jnz 1f
    movups xmm0, [VECTORS]
    movups xmm1, [VECTORS + 16]
    // A closing gate may have let the remains of a copy through in place of arguments.
1:  pxor xmm15, xmm15
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movups [VECTORS + 16 * \n], xmm15
    .endr
    movups xmm15, [VECTORS + 16 * 15]
    .cfi_remember_state
    pop_frame
    ret
    .cfi_restore_state

.Lchoose:
    mov edi, [WORD_AT]
    lea rsi, [ARGUMENTS]
    call own_gate_choose
    mov [WORD_AT], eax
    move_saved load
    move_results load
    jmp .Lchosen

.Lcopy:
    mov r10d, FEW_ARGUMENT_BYTES / 8
    mov r11d, MANY_ARGUMENT_BYTES / 8
    test dword ptr [WORD_AT], OWN_MANY_ARGUMENTS
    cmovnz r10d, r11d
1:  push qword ptr [rbp + 8 + 8 * r10]
    dec r10d
    jnz 1b
    jmp .Lcopied

.Lpiece:
    mov [VECTORS - 8], rdx
    lea rsp, [VECTORS - 16]
    and rsp, -16
    mov rdi, rax
    mov esi, [WORD_AT]
    lea rdx, [ARGUMENTS]
    mov rcx, rbp
    call pool_replace
    mov rdx, [VECTORS - 8]
    jmp .Lreplaced
end own_gate

function plain_call
#ifdef MASKED
    find_thread r10
    cmp byte ptr fs:[r10 + THREAD_LEVEL], LEVEL_OUTSIDE
    jne harden_gate
#endif
    load_entry r11
    find_function r11, r11d
    jmp r11
end plain_call

// Leaves the domain for one call, as a signal does for its handler: a `suspension` marks the place
// on the protected stack, and the start of an `interruption` lies in the red zone of the outer
// gate's frame, where no handler writes. The callee runs below that.
function closing_gate
    .cfi_personality 0x1b, closing_personality
    mov r10, rsp
    sub r10, [rip + sealed + SEALED_STACKS]
    cmp r10, [rip + sealed + SEALED_STACKS_SIZE]
    jae plain_call
    push_gate_frame
    find_thread r12
    sub rsp, SUSPENSION_SIZE - 24
    push qword ptr fs:[r12 + THREAD_DIVERTED_RETURN]
    push qword ptr fs:[r12 + THREAD_CONNECTION_TOP]
    push qword ptr fs:[r12 + THREAD_CROSSING]
    mov rax, rsp
    and rax, -16
    mov fs:[r12 + THREAD_CONNECTION_TOP], rax
    mov rbx, fs:[r12 + THREAD_CALLER]
    lea r13, [rbx - 64]
    and r13, -16
    mov [r13 + INTERRUPTION_POSITION], rax
    mov rax, fs:[r12 + THREAD_LONG_TERM_TOP]
    mov [r13 + INTERRUPTION_POSITION + 8], rax
    mov [r13 + INTERRUPTION_POSITION + 16], rsp
    mov [r13 + INTERRUPTION_CALLER], rbx
    mov qword ptr [r13 + INTERRUPTION_CALLER + 8], 0
    mov rax, fs:[r12 + THREAD_INTERRUPTION]
    mov [r13], rax
    mov fs:[r12 + THREAD_CROSSING], rsp
    mov fs:[r12 + THREAD_INTERRUPTION], r13

    load_entry rbx
    mov rax, [rbp]
    test dword ptr [rax - 8], OWN_PASSES_VECTORS
    jnz .Lvector_arguments
    call clear_vectors
.Lcleared:
    find_function rbx, ebx
    mov rbx, [rbp - 48]
    mov r14, [rbp - 56]
    mov r15, [rbp - 64]
    .cfi_remember_state
    .cfi_undefined rip
    .cfi_def_cfa rsp, 8
    .irp register, rbp, rbx, r12, r13, r14, r15
    .cfi_same_value \register
    .endr
    xor ebp, ebp
    mov byte ptr fs:[r12 + THREAD_LEVEL], LEVEL_OUTSIDE
    mov rsp, r13
    set_keys SEALED_CLOSED
    mov rax, rbx
    mov rdx, r14
    mov rcx, r15
    call r11
    mov r13, rax
    mov r14, rdx
    xor r15d, r15d
    // Having opened the key, this trusts no register, and returns only to the newest crossing.
.Lreopen:
    find_thread r12
    mov rax, fs:[r12 + THREAD_INTERRUPTION]
    mov rax, [rax + INTERRUPTION_CALLER]
    mov fs:[r12 + THREAD_CALLER], rax
    set_keys SEALED_CONNECTION
    find_thread r12
    mov rsp, fs:[r12 + THREAD_CROSSING]
    mov byte ptr fs:[r12 + THREAD_LEVEL], LEVEL_CONNECTION
    lea rbp, [rsp + SUSPENSION_SIZE + GATE_FRAME_SIZE]
    describe_gate_frame
    mov rax, fs:[r12 + THREAD_INTERRUPTION]
    mov rax, [rax]
    mov fs:[r12 + THREAD_INTERRUPTION], rax
    pop qword ptr fs:[r12 + THREAD_CROSSING]
    pop qword ptr fs:[r12 + THREAD_CONNECTION_TOP]
    pop qword ptr fs:[r12 + THREAD_DIVERTED_RETURN]
    mov rax, r13
    mov rdx, r14
    test r15d, r15d
    restore_saved_registers
    pop_gate_frame
    jnz 1f
    ret
1:  mov rdi, rax
    jmp throw_again
    .cfi_restore_state

.Lvector_arguments:
    .irp n, 8, 9, 10, 11, 12, 13, 14, 15
    pxor xmm\n, xmm\n
    .endr
    jmp .Lcleared
end closing_gate

function reopen_and_throw
    .cfi_undefined rip
    mov r13, rdi
    mov r15d, 1
    jmp .Lreopen
end reopen_and_throw

// Where a call returns in which `own_admission.c` opened the key.
function own_admission_ends
    .cfi_undefined rip
    nop // An unwinder looks up the byte before a return address.
label own_admitted_return
    push rax
    push rax
    push rcx
    push rdx
    find_thread rax
    mov rcx, fs:[rax + THREAD_OWN_DIVERTED]
    mov [rsp + 24], rcx
    mov qword ptr fs:[rax + THREAD_OWN_DIVERTED], 0
    set_keys SEALED_CLOSED
    pop rdx
    pop rcx
    pop rax
    ret
end own_admission_ends

// The child of a vfork shares the thread's state, and may never come back from a gate.
function own_vfork
    .globl harden_vfork
    .type harden_vfork, @function
harden_vfork:
    push rax
    .cfi_def_cfa_offset 16
    call vfork_prepare
    pop rax
    pop rdi
    .cfi_def_cfa_offset 0
    .cfi_register rip, rdi
    mov eax, VFORK
    syscall
    push rdi
    .cfi_def_cfa_offset 8
    .cfi_offset rip, -8
    mov edi, eax
    jmp vfork_finish
end own_vfork

    .section .data.rel.ro, "aw"
    .p2align 3
routes:
    .quad harden_gate, closing_gate, plain_call, plain_call
