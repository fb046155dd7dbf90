// A *run* copies or fills upwards, and takes no lock: to the destination's next whole word, then 16
// bytes at a time, then the rest.
#include "shares.inc"

// Leaves the next edx bytes of the source, fewer than 8, at the bottom of rax. It reads a whole
// word, but nothing beyond their stripe. Clobbers r10.
.macro fetch_bytes source
    .ifc \source, pattern
    lea r10d, [8 * rdi]
    shrx rax, r11, r10
    .else
    lea r10, [rdx - 8]
    xor eax, eax
    cmp sil, STRIPE_SIZE - 8
    cmovbe r10, rax
    .ifc \source, masked
    mov rax, gs:[rsi + r10]
    xor rax, gs:[rsi + r10 + MASK_DISTANCE]
    .else
    mov rax, [rsi + r10]
    .endif
    imul r10d, r10d, -8
    shrx rax, rax, r10
    .endif
.endm

// To xmm13. Clobbers xmm14.
.macro fetch_words source, move
    .ifc \source, masked
    read_words \move, xmm13, xmm14, rsi
    .endif
    .ifc \source, plain
    \move xmm13, [rsi]
    .endif
.endm

.macro advance source, size
    .ifnc \source, pattern
    add rsi, \size
    .endif
    add rdi, \size
    sub rcx, \size
.endm

// Copies rcx bytes, at least one, to masked memory. A pattern is the word in r11. Clobbers rax,
// rdx, r10 and xmm13 to xmm15.
.macro run_to_masked source
function run_from_\source
    test dil, 7
    jnz .Lpart\@
.Laligned\@:
    cmp rcx, 8
    jb .Lpart\@
    .ifc \source, pattern
    vmovq xmm13, r11
    vpunpcklqdq xmm13, xmm13, xmm13
    .endif
    first_mask
    cmp rcx, 16
    jb .Lword\@
.Lpair\@:
    fetch_words \source, vmovdqu
    write_words vmovdqu, xmm13, rdi
    advance \source, 16
    jz .Ldone\@
    next_mask
    cmp rcx, 16
    jae .Lpair\@
    cmp ecx, 8
    jb .Lpart\@
.Lword\@:
    fetch_words \source, vmovq
    write_words vmovq, xmm13, rdi
    advance \source, 8
    jnz .Lpart\@
.Ldone\@:
    ret
.Lpart\@:
    mov edx, edi
    or edx, -8
    neg edx
    cmp rdx, rcx
    cmova edx, ecx
    fetch_bytes \source
    lea r10d, [8 * rdi]
    shlx rax, rax, r10
    vmovq xmm13, rax
    mov rax, -1
    shl edx, 3
    bzhi rax, rax, rdx
    shr edx, 3
    shlx rax, rax, r10
    mov r10, rdi
    and r10, -8
    read_words vmovq, xmm15, xmm14, r10
    vmovq xmm14, rax
    vpblendvb xmm13, xmm15, xmm13, xmm14
    first_mask
    write_words vmovq, xmm13, r10
    advance \source, rdx
    jnz .Laligned\@
    ret
end run_from_\source
.endm

    run_to_masked masked
    run_to_masked plain
    run_to_masked pattern

// Likewise for any two sides of which one is masked.
function run_copy
    test rsi, rsi
    jns run_from_plain
    test rdi, rdi
    js run_from_masked
    jmp .Lmore_pairs
.Lplain_pair:
    fetch_words masked, vmovdqu
    vmovdqu [rdi], xmm13
    advance masked, 16
.Lmore_pairs:
    cmp rcx, 16
    jae .Lplain_pair
    test cl, 8
    jz .Lmore_bytes
    fetch_words masked, vmovq
    vmovq [rdi], xmm13
    advance masked, 8
.Lmore_bytes:
    jrcxz .Lplain_done
    movzx eax, byte ptr gs:[rsi]
    xor al, gs:[rsi + MASK_DISTANCE]
    mov [rdi], al
    advance masked, 1
    jmp .Lmore_bytes
.Lplain_done:
    ret
end run_copy

// Gives the word at rdi a new mask. The caller holds its lock.
function mask_refresh
    mov rsi, rdi
    mov ecx, 8
    jmp run_from_masked
end mask_refresh
