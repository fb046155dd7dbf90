// What libc and ld.so call in place of their own WRPKRU and XRSTOR.
#include "domain.inc"

// `system_patches.c` checks that the operand which is replaced is [rsp + 64].
#define SAVED_STATE 64
#define XSAVE_PKRU 0x200

.macro compare_level level
    find_thread rcx
    cmp byte ptr fs:[rcx + THREAD_LEVEL], \level
    mov ecx, 0
.endm

// The second comparison keeps a jump to the WRPKRU from returning with a domain open.
.macro write_if_at level, state
    compare_level \level
    jne .Lother\@
    write_pkru \state
    compare_level \level
    je .Ldone
    ud2
.Lother\@:
.endm

// As WRPKRU, except that the domains stay closed, or open for a callback. Changes no register.
function checked_wrpkru
    pushfq
    .cfi_adjust_cfa_offset 8
    push rax
    .cfi_adjust_cfa_offset 8
    // Where the domains have no keys, the last form leaves every bit as it was given.
    cmp byte ptr [rip + sealed + SEALED_USES_PERMISSIONS], 0
    jne 1f
    write_if_at LEVEL_CONNECTION, SEALED_CONNECTION
    write_if_at LEVEL_LONG_TERM, SEALED_OPEN
1:  write_pkru SEALED_CLOSED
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
label guarded_xrstor
    xrstor [rcx]
    test eax, XSAVE_PKRU
    jz .Lrestored
    ud2
.Lrestored:
    pop rcx
    .cfi_adjust_cfa_offset -8
    ret
end checked_xrstor
