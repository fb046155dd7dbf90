// The ways into masked code, and the stops where there is none.
#include "calls.inc"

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
    call_keeping_vectors mask_catch_up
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
label no_copy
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
