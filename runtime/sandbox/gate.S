// The gate between the program and the sandbox. It is the same in both directions.
//
//      the stack that is left        the gate's stack        the other side's stack
//     | stack arguments    | -.                             |                     |
//     | return address     |  |      `sandbox_depart`       +---------------------+
//     | rbp, rbx, r12...r15|  |---------- copies ---------> | stack arguments     |
//     | `struct registers` | -'                             | `struct registers`  |
//     +--------------------+ <- the passage                 | the callee's frames |
//
// A thread changes sides only while it is on the gate's stack. A signal that arrives there waits
// until `arrive`, so every handler finds the thread wholly on one side.
#include "../domain.inc"
#include "offsets.h"

.macro find_side register
    mov \register, [rip + side@gottpoff]
.endm

.macro move_registers operation, base
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    \operation movups, xmm\n, \base+16*\n
    .endr
    .set .Lat, REGISTERS_GENERAL
    .irp register, rdi, rsi, rdx, rcx, r8, r9, rax, r10, r11
    \operation mov, \register, \base+.Lat
    .set .Lat, .Lat + 8
    .endr
.endm

// A stub jumps here with its gate's number in r11d.
function sandbox_gate
    find_side r10
    cmp byte ptr fs:[r10 + SIDE_IS_INSIDE], 0
    mov r10d, CROSS_EXPORT
    je cross
    load_entry r11
    find_function r11, r11d
    jmp r11
end sandbox_gate

// Stands for a library's indirect branch to r11. A jump may have the red zone and r10 in use.
function sandbox_branch
    cmp r11, [rip + sandbox + SANDBOX_CODE]
    jb 1f
    cmp r11, [rip + sandbox + SANDBOX_CODE + 8]
    jae 1f
    jmp r11
1:  lea rsp, [rsp - RED_ZONE]
    .cfi_adjust_cfa_offset RED_ZONE
    push rax
    .cfi_adjust_cfa_offset 8
    lea rax, [rip + sandbox + SANDBOX_CODE]
2:  add rax, CODE_SIZE
    cmp qword ptr [rax + 8], 0
    je 3f
    cmp r11, [rax]
    jb 2b
    cmp r11, [rax + 8]
    jae 2b
3:  cmp byte ptr [rax + 16], 0
    jne 4f
    // A trampoline of the program's may lead into a library past its stubs.
    find_side rax
    cmp byte ptr fs:[rax + SIDE_IS_INSIDE], 1
4:  pop rax
    .cfi_adjust_cfa_offset -8
    lea rsp, [rsp + RED_ZONE]
    .cfi_adjust_cfa_offset -RED_ZONE
    je 5f
    jmp r11
5:  mov r10d, CROSS_CALLBACK
    jmp cross
end sandbox_branch

function sandbox_cross
    mov r11, r8
    mov r10d, r9d
    jmp cross
end sandbox_cross

// Calls r11 on the other side, for the reason in r10d.
function cross
    .cfi_personality 0x1b, sandbox_personality
    push_frame
    .irp register, rbx, r12, r13, r14, r15
    push \register
    .endr
    describe_gate_frame
    sub rsp, REGISTERS_SIZE + PASSAGE_REGISTERS
    move_registers save, rsp+PASSAGE_REGISTERS
    mov rbx, rsp
    and rsp, -16
    call sandbox_prepare
    // No unwinder gets further: the frames above may be closed to it.
    .cfi_def_cfa rsp, 8
    .cfi_undefined rip
    .irp register, rbp, rbx, r12, r13, r14, r15
    .cfi_same_value \register
    .endr
    mov rsp, rax
    mov rdi, rbx
    call sandbox_depart
    mov r12, rdx
    mov rsp, rax
    call arrive
    move_registers load, rsp
    add rsp, REGISTERS_SIZE
    .irp register, ebx, ebp, r13d, r14d, r15d
    xor \register, \register
    .endr
    .irp n, 8, 9, 10, 11, 12, 13, 14, 15
    pxor xmm\n, xmm\n
    .endr
    call r11
    xor r13d, r13d
    // The callee may have spoilt any register. r12 is checked, and says where the rest are.
.Lreturn:
    mov rbx, rax
    mov r14, rdx
    call sandbox_prepare
    lea rsp, [rax - 32]
    movups [rsp], xmm0
    movups [rsp + 16], xmm1
    mov edi, r12d
    mov rsi, rbx
    mov edx, r13d
    call sandbox_return
    movups xmm0, [rsp]
    movups xmm1, [rsp + 16]
    lea rbp, [rax + PASSAGE_REGISTERS + REGISTERS_SIZE + 40]
    mov rsp, rax
    describe_gate_frame
    // An alternate stack may be closed, and a signal's frame holds the rights to go on with.
    cmp dword ptr [rsp + PASSAGE_REASON], CROSS_SIGNAL
    je 2f
    call arrive
    jmp 3f
2:  call take_deferred
3:  mov rax, rbx
    mov rdx, r14
    .irp register, ecx, esi, edi, r8d, r9d, r10d, r11d
    xor \register, \register
    .endr
    test r13d, r13d
    restore_saved_registers
    pop_gate_frame
    jnz 1f
    ret
1:  mov rdi, rax
    jmp sandbox_throw
end cross

function sandbox_return_exception
    .cfi_undefined rip
    and rsp, -16
    mov rax, rdi
    mov r12d, esi
    mov r13d, 1
    jmp .Lreturn
end sandbox_return_exception

// Ends a crossing. A deferred signal comes back as the fault of the HLT, with a frame of its own.
function arrive
    find_side r8
    mov esi, [rip + sealed + SEALED_PROGRAM_BITS]
    test esi, esi
    jz take_deferred
    cmp byte ptr fs:[r8 + SIDE_IS_INSIDE], 0
    je take_deferred
    mov edi, -1
    call change_other_keys
take_deferred:
    find_side r8
    mov ecx, fs:[r8 + SIDE_DEFERRED]
    jecxz 2f
    find_thread rax
    mov fs:[rax + THREAD_DELIVERING], ecx
label deferral_ends
    hlt
2:  ret
end arrive

function load_or_zero
    xor eax, eax
label load_may_fault
    mov rax, [rdi]
label load_failed
    ret
end load_or_zero
