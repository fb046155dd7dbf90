// Part of libflows.so. Each function is `void f(void *out, const void *in)`, and takes 32 bytes
// from `in` to `out` by one kind of instruction. The output of `keep_*` must be tagged as the input
// is, that of `drop_*` not at all, and that of `half_*` for 16 bytes. That of `chosen_*` has no
// such tags, and yet depends on the input.
    .intel_syntax noprefix
    .section .note.GNU-stack, "", @progbits

    .section .rodata
table:
    .fill 1024, 1, 7
indices:
    .long 0, 1, 2, 3, 4, 5, 6, 7

.macro move name
    .text
    .globl \name
    .type \name, @function
\name:
    .cfi_startproc
.endm

.macro done name
    ret
    .cfi_endproc
    .size \name, . - \name
.endm

// Runs the instructions on each 8 bytes in rax, each 16 in xmm1, or all 32 in ymm1.
.macro general name, first, second="nop", third="nop"
    move \name
    .irp at, 0, 8, 16, 24
    mov rax, [rsi + \at]
    \first
    \second
    \third
    mov [rdi + \at], rax
    .endr
    done \name
.endm

.macro sse name, first, second="nop", third="nop"
    move \name
    .irp at, 0, 16
    pxor xmm0, xmm0
    pxor xmm2, xmm2
    movdqu xmm1, [rsi + \at]
    \first
    \second
    \third
    movdqu [rdi + \at], xmm1
    .endr
    done \name
.endm

.macro avx name, first, second="nop", third="nop", fourth="nop"
    move \name
    vzeroall
    lea rax, [rip + table]
    vmovdqu ymm1, [rsi]
    \first
    \second
    \third
    \fourth
    vmovdqu [rdi], ymm1
    vzeroupper
    done \name
.endm

    general keep_arithmetic, "imul rax, rax, 3", "bswap rax", "lea rax, [rax + 2 * rax + 1]"
    general keep_high_product, "mov ecx, 5", "mul rcx", "mov rax, rdx"
    general keep_stack, "push rax", "xor eax, eax", "pop rax"
    general keep_conditional, "xor ecx, ecx", "cmovz rcx, rax", "mov rax, rcx"
    general keep_exchange, "xor ecx, ecx", "xchg rcx, rax", "mov rax, rcx"
    general keep_mmx, "movq mm1, rax", "movq rax, mm1", "emms"
    general keep_adx, "xor ecx, ecx", "adcx rcx, rax", "mov rax, rcx"
    general keep_adox, "xor ecx, ecx", "adox rcx, rax", "mov rax, rcx"
    general keep_mulx, "mov rdx, rax", "mov ecx, 5", "mulx rax, r8, rcx"
    general keep_table, "movzx eax, al", "lea rcx, [rip + table]", "mov rax, [rcx + rax]"
    general drop_constant, "mov eax, 1"
    general drop_xor, "xor eax, eax"
    general drop_subtraction, "sub rax, rax"
    general chosen_setcc, "cmp rax, 5", "mov eax, 0", "seta al"
    general chosen_cmov, "test al, al", "mov eax, 1", "cmovs rax, rdi"
    general chosen_borrow, "cmp rax, 5", "sbb rax, rax"
    general chosen_rotation, "shr rax, 1", "mov eax, 0", "rcl rax, 1"
    general chosen_stack_entry, "and eax, 8", "mov rax, [rsp + rax]"
    general drop_flags, "cmp rax, 5", "cmp rdi, 5", "sbb rax, rax"

    move chosen_branch
    cmp byte ptr [rsi], 0
    je 1f
    mov qword ptr [rdi], 1
1:  done chosen_branch

    move drop_after_branch
    cmp byte ptr [rsi], 0
    je 1f
    nop
1:  mov qword ptr [rdi], 1
    done drop_after_branch

    sse keep_sse, "paddd xmm2, xmm1", "pshufd xmm1, xmm2, 0x1b"
    sse keep_sse_halves, "movhlps xmm2, xmm1", "movlhps xmm2, xmm1", "movaps xmm1, xmm2"
    sse keep_shuffle_index, "pshufb xmm2, xmm1", "movdqa xmm1, xmm2"
    sse keep_aes, "aesenc xmm2, xmm1", "movdqa xmm1, xmm2"
    sse keep_aes_schedule, "aeskeygenassist xmm2, xmm1, 1", "movdqa xmm1, xmm2"
    sse keep_carryless, "pclmulqdq xmm2, xmm1, 0", "movdqa xmm1, xmm2"
    sse keep_sha, "sha256msg1 xmm2, xmm1", "movdqa xmm1, xmm2"
    sse keep_sha_implicit, "movdqa xmm0, xmm1", "pxor xmm1, xmm1", "sha256rnds2 xmm1, xmm2"
    sse drop_pxor, "pxor xmm1, xmm1"

    avx keep_avx2, "vpaddq ymm2, ymm1, ymm0", "vpermq ymm1, ymm2, 0x1b"
    avx keep_broadcast, "vpbroadcastb ymm1, byte ptr [rsi]"
    avx keep_lanes, "vextracti128 xmm2, ymm1, 1", "vinserti128 ymm1, ymm2, xmm2, 1"
    avx keep_upper_lane, "pxor xmm1, xmm1", "vperm2i128 ymm1, ymm1, ymm1, 0x11"
    avx keep_upper_after_sse, "movdqa xmm1, xmm0", "vpermq ymm1, ymm1, 0xff"
    avx keep_vaes, "vaesenc ymm1, ymm0, ymm1"
    avx keep_gather, "vmovdqu ymm3, [rip + indices]", "vpcmpeqd ymm2, ymm2, ymm2", \
        "vpxor xmm1, xmm1, xmm1", "vpgatherdd ymm1, [rsi + 4 * ymm3], ymm2"
    avx keep_gather_index, "vpsrld ymm3, ymm1, 24", "vpcmpeqd ymm2, ymm2, ymm2", \
        "vpxor xmm1, xmm1, xmm1", "vpgatherdd ymm1, [rax + 4 * ymm3], ymm2"
    avx keep_masked_store, "vpcmpeqd ymm2, ymm2, ymm2", "vpmaskmovd [rdi], ymm2, ymm1", \
        "vmovdqu ymm1, [rdi]"
    avx keep_avx512, "vpaddq zmm17, zmm1, zmm0", "vpternlogq zmm2, zmm17, zmm0, 0x96", \
        "vmovdqa64 ymm1, ymm2"
    avx keep_avx512_masked, "kxnorw k1, k1, k1", "vmovdqu32 [rdi]{k1}, ymm1", "vmovdqu ymm1, [rdi]"
    avx half_vex_move, "vmovdqa xmm1, xmm1"
    avx half_vzeroupper, "vzeroupper"
    avx drop_vpxor, "vpxor xmm1, xmm1, xmm1"
    avx drop_vpsub, "vpsubq ymm1, ymm1, ymm1"
    avx drop_vzeroall, "vzeroall"

    move keep_string
    mov ecx, 4
    rep movsq
    done keep_string

    move keep_fill
    mov al, [rsi]
    mov ecx, 32
    rep stosb
    done keep_fill

    move keep_x87
    .irp at, 0, 8, 16, 24
    fild qword ptr [rsi + \at]
    fistp qword ptr [rdi + \at]
    .endr
    done keep_x87

// The first call through the PLT saves and restores the vector registers.
    move keep_lazy_binder
    push rdi
    .cfi_adjust_cfa_offset 8
    vmovdqu ymm1, [rsi]
    call store_ymm1@PLT
    pop rdi
    .cfi_adjust_cfa_offset -8
    done keep_lazy_binder

    move store_ymm1
    vmovdqu [rdi], ymm1
    vzeroupper
    done store_ymm1

// Sends this process SIGUSR1 while ymm1 and r8 hold the input.
.macro interrupt
    vmovdqu ymm1, [rsi]
    mov r8, [rsi]
    mov r9, rdi
    mov eax, 39
    syscall
    mov edi, eax
    mov esi, 10
    mov eax, 62
    syscall
.endm

    move keep_across_signal
    interrupt
    vmovdqu [r9], ymm1
    mov [r9], r8
    vzeroupper
    done keep_across_signal
