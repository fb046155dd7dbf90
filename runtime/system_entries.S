// Two functions of the C library that must see the caller's stack just as the caller left it.
#include "domain.inc"
#include "kernel_call.inc"

#include <sys/syscall.h>

.macro exported name
    .globl \name
    .type \name, @function
\name:
    .cfi_startproc
.endm

// A new thread returns from `clone` on another stack. An allocator may also call this while it
// starts, when looking for the C library's function could need that allocator.
exported syscall
    .irp number, SYS_prctl, SYS_seccomp
    cmp edi, \number
    je filters_call
    .endr
    .irp number, SYS_getrlimit, SYS_setrlimit, SYS_prlimit64
    cmp edi, \number
    je limits_call
    .endr
#ifdef MASKED
    .irp number, SYS_clone, SYS_clone3, SYS_vfork, SYS_rt_sigreturn
    cmp edi, \number
    je program_call
    .endr
    jmp mask_system_call
#else
    jmp program_call
#endif
end syscall

function program_call
    make_system_call .Lunused
end program_call

// `dlopen` takes its search path and $ORIGIN from the file that it returns to.
exported dlopen
    push rsi
    .cfi_adjust_cfa_offset 8
    mov rsi, [rsp + 8]
    call modules_route
    pop rsi
    .cfi_adjust_cfa_offset -8
    mov rdi, rdx
    jmp rax
end dlopen
