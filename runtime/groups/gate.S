// Begin and end on a cached key, with no lock and no atomic change: a thread notes its hold and then
// checks the key's tag, while `keys_withdraw` clears the tag, has the kernel order every thread's
// accesses, and then looks for holds. All other cases go to `access.c`, with the same arguments.
#include "../checked_write.inc"
#include "offsets.h"

// Leaves PKRU in eax, the key in rcx, the thread's holds at fs:r8, the book in r9, the tag in r10.
.macro find_key locked
    mov r8, [rip + holds@gottpoff]
    cmp byte ptr fs:[r8 + HOLDS_IS_QUICK], 0
    je \locked
    lea r9, [rip + book]
    mov edi, edi
    mov r11d, edi
    and r11d, HINTS - 1
    xor ecx, ecx
    rdpkru
    mov edx, [rip + sealed + SEALED_QUICK_MASK]
    and edx, eax
    cmp edx, [rip + sealed + SEALED_GATE_EXPECTED]
    jne \locked
    movzx ecx, byte ptr [r9 + r11 + BOOK_HINTS]
    lea r10, [rdi + 1]
    cmp r10, [r9 + 8 * rcx]
    jne .Lsearch_\locked
.Lfound_\locked:
.endm

// Groups can share a hint.
.macro search locked
.Lsearch_\locked:
    mov ecx, KEYS - 1
1:  cmp r10, [r9 + 8 * rcx]
    je .Lfound_\locked
    loop 1b
    jmp \locked
.endm

// Gives the key the rights in esi, and returns 0. The write traps unless the book stays read-only.
// In a hardened process, where a jump to it could open a domain, it always traps and is not used.
.macro write_rights
    cmp byte ptr [rip + sealed + SEALED_HAS_GATE], 0
    je access_refresh
    lea rsi, [rsi + 4 * rcx]
    and eax, [r9 + 4 * rcx + BOOK_OTHER_BITS]
    or eax, [r9 + 4 * rsi + BOOK_DENIALS]
    xor ecx, ecx
    xor edx, edx
    checked_write sealed, sealed+SEALED_GATE_EXPECTED
    movzx eax, byte ptr fs:[r8 + HOLDS_WAS_TOLD]
    test eax, eax
    jne access_refresh
    ret
.endm

.macro exported name
    .globl \name
    .type \name, @function
    .p2align 6
\name:
    .cfi_startproc
.endm

    .intel_syntax noprefix
    .section .note.GNU-stack, "", @progbits
    .hidden sealed, book, holds
    .globl gates_start, gates_end
    .hidden gates_start, gates_end
    .text
gates_start:

exported harden_group_begin
    lea eax, [rsi - 1]
    cmp eax, 2
    ja access_begin_locked
    find_key access_begin_locked
    mov r11, fs:[r8 + 8 * rcx + HOLDS_LEVELS]
    mov rdx, r11
    shr rdx, DEEPEST_LEVEL
    jnz access_begin_locked
    mov esi, esi
    lea rdx, [rsi + 4 * r11]
    mov fs:[r8 + 8 * rcx + HOLDS_LEVELS], rdx
    cmp r10, [r9 + 8 * rcx]
    jne .Lwithdrawn
    mov edx, fs:[r8 + HOLDS_USES]
    inc edx
    mov fs:[r8 + HOLDS_USES], edx
    add rdx, [r9 + BOOK_EPOCH]
    mov fs:[r8 + 8 * rcx + HOLDS_LAST_USE], rdx
    write_rights
.Lwithdrawn:
    mov fs:[r8 + 8 * rcx + HOLDS_LEVELS], r11
    jmp access_begin_locked
    search access_begin_locked
    .cfi_endproc
    .size harden_group_begin, . - harden_group_begin

exported harden_group_end
    find_key access_end_locked
    mov rsi, fs:[r8 + 8 * rcx + HOLDS_LEVELS]
    test rsi, rsi
    jz access_end_locked
    shr rsi, 2
    mov fs:[r8 + 8 * rcx + HOLDS_LEVELS], rsi
    and esi, 3
    write_rights
    search access_end_locked
    .cfi_endproc
    .size harden_group_end, . - harden_group_end
gates_end:
