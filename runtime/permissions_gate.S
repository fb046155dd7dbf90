// What a gate calls where it would write PKRU, if page permissions stand in for the keys.
#include "domain.inc"

// Holds the level in eax. Like `set_keys`, it clobbers only eax, ecx, edx and the flags.
function hold_level
    push_frame
    and rsp, -16
    .irp register, rdi, rsi, r8, r9, r10, r11
    push \register
    .endr
    mov edi, eax
    call permissions_hold
    .irp register, r11, r10, r9, r8, rsi, rdi
    pop \register
    .endr
    pop_frame
    ret
end hold_level
