// What libc and ld.so call in place of their own WRPKRU and XRSTOR.
#include "domain.inc"

// `system_patches.c` checks that the operand which is replaced is [rsp + 64].
#define SAVED_STATE 64
#define XSAVE_PKRU 0x200

.macro test_inside
    find_thread rcx
    cmp byte ptr fs:[rcx + THREAD_INSIDE], 0
    mov ecx, 0
.endm

// As WRPKRU, except that the domain stays closed, or open for a callback. Changes no register.
function checked_wrpkru
    pushfq
    .cfi_adjust_cfa_offset 8
    push rax
    .cfi_adjust_cfa_offset 8
    and eax, [rip + sealed + SEALED_OTHER_BITS]
    test_inside
    je .Loutside
    or eax, [rip + sealed + SEALED_OPEN]
    write_pkru SEALED_OPEN
    // Otherwise a jump to that WRPKRU would return with the domain open.
    test_inside
    jne .Ldone
    ud2
.Loutside:
    or eax, [rip + sealed + SEALED_CLOSED]
    write_pkru SEALED_CLOSED
.Ldone:
    pop rax
    .cfi_adjust_cfa_offset -8
    popfq
    .cfi_adjust_cfa_offset -8
    ret
end checked_wrpkru

function change_other_keys
    xor ecx, ecx
    rdpkru
    and eax, edi
    or eax, esi
    jmp checked_wrpkru
end change_other_keys

// Changes no general register, and leaves the flags as the caller's `xor edx, edx` did.
function checked_xrstor
    push rcx
    .cfi_adjust_cfa_offset 8
    lea rcx, [rsp + 16 + SAVED_STATE]
    // `gadget-check` knows a guard by these four instructions.
    .globl guarded_xrstor
    .hidden guarded_xrstor
guarded_xrstor:
    xrstor [rcx]
    test eax, XSAVE_PKRU
    jz .Lrestored
    ud2
.Lrestored:
    pop rcx
    .cfi_adjust_cfa_offset -8
    ret
end checked_xrstor
