// Where checked code comes when the shadow does not show an access's key.
//
//     | the red zone   |
//     | the address    |
//     | its size       |
//     | how it is used |
//     | return address | <- rsp
#include "../domain.inc"

function keyed_check_entry
    .cfi_undefined rip
    .irp register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11, rbp
    push \register
    .endr
    mov rbp, rsp
    and rsp, -16
    mov rcx, [rbp + 80]
    mov edx, [rbp + 88]
    mov rsi, [rbp + 96]
    mov rdi, [rbp + 104]
    dec rcx
    call check_slowly
    mov rsp, rbp
    .irp register, rbp, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax
    pop \register
    .endr
    ret RED_ZONE + 24
end keyed_check_entry

// The kernel then saves the registers that checked code has in use.
function keyed_log_by_trap
label keyed_log_trap
    hlt
    ret
end keyed_log_by_trap
