// Copies and fills, on masked or ordinary memory. They are cut into runs, each of which among
// threads stays within one stripe of each side, and holds their locks.
#include "shares.inc"

// A signal that is held back waits for the end of the run.
#define LONGEST_RUN 1024

    .pushsection .text
function admit_signals
    ret
end admit_signals
    .popsection

// Shortens rcx to what is left of the stripe. Clobbers rax.
.macro limit_to_stripe address
    mov eax, \address
    or eax, -STRIPE_SIZE
    neg eax
    cmp rax, rcx
    cmovb rcx, rax
.endm

// Shortens rcx to a run, and takes that from r8. Sets the zero flag if nothing is left.
// Clobbers rax.
.macro limit_run
    mov eax, LONGEST_RUN
    cmp rax, rcx
    cmovb rcx, rax
    sub r8, rcx
.endm

.macro probe_either address
    mov r10, \address
    mov rax, MASK_BASE
    add rax, r10
    test r10, r10
    cmovs r10, rax
    movzx eax, byte ptr [r10]
.endm

// Leaves in rax and r10 the locks of a run from rsi to rdi, which may be the same.
.macro find_locks
    mov rax, rdi
    mov rdx, rsi
    test rdi, rdi
    cmovns rax, rsi
    test rsi, rsi
    cmovns rdx, rdi
    find_lock rax
    mov rax, r10
    find_lock rdx
.endm

// Copies rcx bytes like `rep movsb`, when a side is masked. Clobbers rax, rdx, r8, r10, r11 and
// xmm13 to xmm15.
function mask_copy_up
    mov r8, rcx
.Lnext_run:
    mov rcx, r8
    jrcxz .Lcopied
    // A destination just above the source is fed what was copied there.
    lea rax, [rdi - 1]
    sub rax, rsi
    cmp rax, rcx
    lea rax, [rax + 1]
    cmovb rcx, rax
    if_shared .Lshared_run
    limit_run
    jz run_copy
    call run_copy
.Lrun_ended:
    call admit_signals
    jmp .Lnext_run
.Lcopied:
    ret
.Lshared_run:
    limit_to_stripe edi
    limit_to_stripe esi
    sub r8, rcx
    probe_either rdi
    probe_either rsi
.Ltake_locks:
    find_locks
    try_lock
    jc .Lwait
    mov r11, r10
    cmp rax, r10
    je .Llocked
    mov r10, rax
    try_lock
    jnc .Llocked
    inc dword ptr [r11]
.Lwait:
    call wait_for_lock
    jmp .Ltake_locks
.Llocked:
    call run_copy
    dec rdi
    dec rsi
    find_locks
    inc rdi
    inc rsi
    unlock
    cmp rax, r10
    je .Lunlocked
    inc dword ptr [rax]
.Lunlocked:
    test r8, r8
    jnz .Lrun_ended
    ret
end mask_copy_up

// Fills rcx bytes of masked memory, each word with r11. Clobbers what a copy does, but for r11.
function mask_fill_up
    jrcxz .Lfilled
    mov r8, rcx
    if_shared .Lshared_fill
    limit_run
    jz run_from_pattern
    call run_from_pattern
.Lfill_more:
    call admit_signals
    mov rcx, r8
    jmp mask_fill_up
.Lfilled:
    ret
.Lshared_fill:
    limit_to_stripe edi
    sub r8, rcx
    probe rdi
    find_lock rdi
    jmp .Ltry_fill
.Lwait_to_fill:
    call wait_for_lock
.Ltry_fill:
    try_lock
    jc .Lwait_to_fill
    call run_from_pattern
    lea rax, [rdi - 1]
    find_lock rax
    unlock
    jmp .Lfill_more
end mask_fill_up

.macro park
    vmovq xmm11, rax
    vpinsrq xmm11, xmm11, rdx, 1
    vmovq xmm12, r8
    vpinsrq xmm12, xmm12, r11, 1
.endm

.macro unpark_and_return
    vmovq rax, xmm11
    vpextrq rdx, xmm11, 1
    vmovq r8, xmm12
    vpextrq r11, xmm12, 1
    ret RED_ZONE
.endm

helper mask_copy
    mov r10, rdi
    or r10, rsi
    js .Lmasked_copy
    rep movsb
    ret RED_ZONE
.Lmasked_copy:
    park
    call mask_copy_up
    unpark_and_return
end mask_copy

helper mask_fill
    park
    test rdi, rdi
    js .Lmasked_fill
    mov edx, ecx
    shr rcx, 3
    rep stosq
    and edx, 7
    jz .Lfill_done
.Lplain_byte:
    stosb
    shr rax, 8
    dec edx
    jnz .Lplain_byte
.Lfill_done:
    unpark_and_return
.Lmasked_fill:
    mov rdx, rcx
    lea ecx, [8 * rdi]
    rol rax, cl
    mov rcx, rdx
    mov r11, rax
    call mask_fill_up
    unpark_and_return
end mask_fill
