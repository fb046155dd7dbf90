// The body of a function like the C library's `syscall`. `after` labels the place that seccomp sees.
.macro make_system_call after
    mov rax, rdi
    mov rdi, rsi
    mov rsi, rdx
    mov rdx, rcx
    mov r10, r8
    mov r8, r9
    mov r9, [rsp + 8]
    syscall
\after:
    cmp rax, -4095
    jae .Lfailed\@
    ret
.Lfailed\@:
    neg eax
    push rax
    .cfi_adjust_cfa_offset 8
    call __errno_location@PLT
    pop rcx
    .cfi_adjust_cfa_offset -8
    mov [rax], ecx
    mov rax, -1
    ret
.endm
