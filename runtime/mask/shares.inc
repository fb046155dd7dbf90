// Macros for code that reads and writes shares. None of it puts a secret in memory unmasked.
#include "../domain.inc"
#include "layout.h"
#include "locks.h"

// Like `function`, for what is called below the red zone and returns by `ret RED_ZONE`.
.macro helper name
function \name
    .cfi_def_cfa_offset 8 + RED_ZONE
    .cfi_offset rip, -8 - RED_ZONE
.endm

.macro call_helper name
    lea rsp, [rsp - RED_ZONE]
    call \name
.endm

// Leaves a mask in xmm15. For AES, `step` says how. Clobbers xmm14 and the flags.
.macro generate step
    cmp byte ptr [rip + mask_generator], MASK_GENERATOR_AES
    je .Laes\@
    call_helper mask_fresh
    jmp .Lgenerated\@
.Laes\@:
    \step
    vaesenc xmm15, xmm15, fs:[MASK_STEP_KEY]
.Lgenerated\@:
.endm

.macro take_pad
    vmovdqu xmm15, fs:[MASK_PAD_16]
    vaesenc xmm15, xmm15, fs:[MASK_PAD_KEY]
    vmovdqu fs:[MASK_PAD_16], xmm15
.endm

.macro first_mask
    generate take_pad
.endm

// xmm15 must still hold the last mask.
.macro next_mask
    generate
.endm

// `move` is vmovq for one word, and vmovdqu for two.
.macro read_words move, value, other, at:vararg
    \move \value, gs:[\at]
    \move \other, gs:[\at + MASK_DISTANCE]
    vpxor \value, \value, \other
.endm

// Uses the mask in xmm15. Clobbers xmm14.
.macro write_words move, value, at:vararg
    vpxor xmm14, \value, xmm15
    \move gs:[\at], xmm14
    \move gs:[\at + MASK_DISTANCE], xmm15
.endm

.macro if_shared label
    cmp byte ptr [rip + mask_is_shared], 0
    jne \label
.endm

// Leaves in r10 the address of the lock for an alias, or for the stripe after it.
.macro find_lock alias, next=0
    rorx r10, \alias, STRIPE_BITS
    .if \next
    inc r10d
    .endif
    imul r10d, r10d, LOCK_HASH
    shr r10d, 32 - LOCK_BITS
    shl r10d, LOCK_SIZE_BITS
    add r10, [rip + mask_first_lock]
.endm

// Sets the carry flag if another thread has the lock at r10.
.macro try_lock
    lock bts dword ptr [r10], 0
.endm

.macro unlock
    inc dword ptr [r10]
.endm

// Makes a bad address fault now, and not while a lock is held. Clobbers r10.
.macro probe alias
    movzx r10d, byte ptr gs:[\alias]
.endm

// Signals are held back while this section runs.
    .section mask_helpers, "ax", @progbits
