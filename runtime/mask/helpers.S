// The helpers of `layout.h` that load and store one value.
//
// A store rewrites each aligned word that it touches. The value is shuffled to its place in a
// window of one or two words, and blended with what the window held.
#include "shares.inc"

#include <sys/syscall.h>

#define SPINS 128

// Waits until the lock at r10 is free, and keeps r10. The holder may have lost its processor, so
// this gives way now and then. Clobbers xmm13 and xmm14.
function wait_for_lock
    vmovq xmm13, rax
    vpinsrq xmm13, xmm13, rcx, 1
    vmovq xmm14, r11
.Lspin_again:
    mov ecx, SPINS
.Lspin:
    pause
    test byte ptr [r10], 1
    jz .Lfree
    dec ecx
    jnz .Lspin
    mov eax, SYS_sched_yield
    syscall
    jmp .Lspin_again
.Lfree:
    vmovq rax, xmm13
    vpextrq rcx, xmm13, 1
    vmovq r11, xmm14
    ret
end wait_for_lock

function mask_wait_for
    mov r10, rdi
    jmp wait_for_lock
end mask_wait_for

// Takes the locks of r11's stripe and of the next.
function lock_both
.Lfirst:
    find_lock r11
    try_lock
    jc .Lwait
    find_lock r11, 1
    try_lock
    jc .Lgive_way
    ret
.Lgive_way:
    find_lock r11
    unlock
    find_lock r11, 1
.Lwait:
    call wait_for_lock
    jmp .Lfirst
end lock_both

.macro if_crossing size, label
    .if \size > 1
    cmp r11b, STRIPE_SIZE - \size
    ja \label
    .endif
.endm

// Takes the locks for an access at r11, and goes on at `held`.
.macro lock_for size, held
    probe r11
    if_crossing \size, .Lboth\@
    find_lock r11
.Ltry\@:
    try_lock
    jnc \held
    call wait_for_lock
    jmp .Ltry\@
    .if \size > 1
.Lboth\@:
    probe r11+\size-1
    call lock_both
    jmp \held
    .endif
.endm

.macro unlock_and_return size
    find_lock r11
    unlock
    if_crossing \size, .Lboth\@
    ret RED_ZONE
    .if \size > 1
.Lboth\@:
    find_lock r11, 1
    unlock
    ret RED_ZONE
    .endif
.endm

// From r11 to the vector register 15. Clobbers r10 and the vector register 14.
.macro read size
    .if \size == 1
    movzx r10d, byte ptr gs:[r11]
    xor r10b, gs:[r11 + MASK_DISTANCE]
    vmovd xmm15, r10d
    .elseif \size == 2
    movzx r10d, word ptr gs:[r11]
    xor r10w, gs:[r11 + MASK_DISTANCE]
    vmovd xmm15, r10d
    .elseif \size == 4
    read_words vmovd, xmm15, xmm14, r11
    .elseif \size == 8
    read_words vmovq, xmm15, xmm14, r11
    .elseif \size == 16
    read_words vmovdqu, xmm15, xmm14, r11
    .elseif \size == 32
    read_words vmovdqu, ymm15, ymm14, r11
    .else
    read_words vmovdqu, ymm15, ymm14, r11 + 32
    vmovdqa ymm11, ymm15
    read_words vmovdqu, ymm15, ymm14, r11
    vinserti64x4 zmm15, zmm15, ymm11, 1
    .endif
.endm

// Stores the part of xmm12 that falls in the window `window` bytes after r11's word. The value is
// `size` bytes long, and belongs `offset` bytes after r11.
.macro merge move, size, offset=0, window=0
    mov r10d, r11d
    and r10d, 7
    neg r10
    add r10, [rip + places_\size]
    vmovdqu xmm13, [r10 + \window - \offset]
    mov r10, r11
    and r10, -8
    read_words \move, xmm14, xmm15, r10 + \window
    vpshufb xmm15, xmm12, xmm13
    vpblendvb xmm13, xmm15, xmm14, xmm13
    first_mask
    write_words \move, xmm13, r10 + \window
.endm

// Moves the 16 bytes at `offset` of a wide value to xmm12. Its first half lies in ymm12 and its
// second in ymm11, or for 32 bytes all of it in ymm12.
.macro take_lane offset
    .if \offset == 32
    vmovdqa ymm12, ymm11
    .elseif \offset
    vextracti128 xmm12, ymm12, 1
    .endif
.endm

.macro write_lanes size, step, offset=0
    take_lane \offset
    \step \offset
    .if \offset + 16 < \size
    write_lanes \size, \step, (\offset+16)
    .endif
.endm

.macro whole_lane offset
    next_mask
    write_words vmovdqu, xmm12, r11 + \offset
.endm

.macro merged_lane offset
    merge vmovdqu, 16, \offset, \offset
    merge vmovq, 16, \offset, (\offset+16)
.endm

.macro first_or_whole_lane offset
    .if \offset
    whole_lane \offset
    .else
    first_mask
    write_words vmovdqu, xmm12, r11
    .endif
.endm

// From where `hold` put the value to r11. Each path ends with `finish`.
.macro write size, finish:vararg
    .if \size < 8
        .if \size > 1
        lea r10d, [r11 + \size - 1]
        xor r10d, r11d
        test r10b, 8
        jnz .Lmerged\@
        .endif
        merge vmovq, \size
    .else
        test r11b, 7
        jnz .Lmerged\@
        .if \size == 8
        first_mask
        write_words vmovq, xmm12, r11
        .else
        write_lanes \size, first_or_whole_lane
        .endif
    .endif
    \finish
    .if \size > 1
.Lmerged\@:
        .if \size <= 8
        merge vmovdqu, \size
        .else
        write_lanes \size, merged_lane
        .endif
    \finish
    .endif
.endm

.macro hold size
    .if \size == 64
    vextracti64x4 ymm11, zmm15, 1
    .endif
    .if \size >= 32
    vmovdqa ymm12, ymm15
    .else
    vmovdqa xmm12, xmm15
    .endif
.endm

.macro helpers size
helper mask_load_\size
    if_shared .Lread_shared\@
    read \size
    ret RED_ZONE
.Lread_shared\@:
    if_crossing \size, .Lread_locked\@
    find_lock r11
.Lread_again\@:
    vmovd xmm12, [r10]
    .if \size < 4
    vmovq xmm13, r10
    read \size
    vmovq r10, xmm13
    .else
    read \size
    .endif
    vmovd xmm13, [r10]
    vpand xmm12, xmm12, [rip + all_but_lowest]
    vpxor xmm12, xmm12, xmm13
    vptest xmm12, xmm12
    jnz .Ltorn\@
    ret RED_ZONE
.Ltorn\@:
    call wait_for_lock
    jmp .Lread_again\@
    .if \size > 1
.Lread_locked\@:
    lock_for \size, .Lread_held\@
.Lread_held\@:
    read \size
    unlock_and_return \size
    .endif
end mask_load_\size

helper mask_store_\size
    hold \size
    if_shared .Lwrite_shared\@
.Lwrite_alone\@:
    write \size, ret RED_ZONE
.Lwrite_shared\@:
    lock_for \size, .Lwrite_held\@
.Lwrite_held\@:
    write \size, unlock_and_return \size
end mask_store_\size

    .if \size <= 16
helper mask_acquire_\size
    if_shared .Lacquire_shared\@
.Lacquired\@:
    read \size
    ret RED_ZONE
.Lacquire_shared\@:
    lock_for \size, .Lacquired\@
end mask_acquire_\size

helper mask_release_\size
    hold \size
    if_shared .Lrelease_shared\@
    jmp .Lwrite_alone\@
.Lrelease_shared\@:
    jmp .Lwrite_held\@
end mask_release_\size
    .endif
.endm

    .irp size, 1, 2, 4, 8, 16, 32, 64
    helpers \size
    .endr

    .section .data.rel.ro, "aw"
    .p2align 4
all_but_lowest:
    .quad -2, 0

// Controls for `vpshufb`, read from as many bytes before the 0 as the value lies into its window. A
// byte with its sign set keeps what was there.
    .irp size, 1, 2, 4, 8, 16
    .fill 8, 1, 0x80
.Lplaces_\size:
    .set .Lplace, 0
    .rept \size
    .byte .Lplace
    .set .Lplace, .Lplace + 1
    .endr
    .fill 32 - \size, 1, 0x80
places_\size:
    .quad .Lplaces_\size
    .endr

// The links from MASK_LINK_COPY on.
label mask_helper_links
    .quad mask_copy, mask_fill
    .org mask_helper_links + MASK_LINK_LOAD - MASK_LINK_COPY
    .irp kind, load, store
    .irp size, 1, 2, 4, 8, 16, 32, 64
    .quad mask_\kind\()_\size
    .endr
    .quad 0
    .endr
    .irp kind, acquire, release
    .irp size, 1, 2, 4, 8, 16
    .quad mask_\kind\()_\size
    .endr
    .quad 0, 0, 0
    .endr
label mask_helper_links_end
