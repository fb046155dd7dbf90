// The hooks that must leave the stack just as they found it.
#include "../domain.inc"
#include "../kernel_call.inc"

#include <sys/syscall.h>

// The hook on the program's entry point, which takes a function in rdx.
    .globl harden_entry
    .type harden_entry, @function
function program_entry
harden_entry:
    .cfi_undefined rip
    push rdx
    push rdx
    call program_prepare
    pop rdx
    pop rdx
    jmp rax
end program_entry

// A new thread returns from `clone` on another stack.
    .globl syscall
    .type syscall, @function
function program_syscall
syscall:
    .irp number, SYS_prctl, SYS_seccomp
    cmp edi, \number
    je filters_call
    .endr
label program_call
    make_system_call .Lunused
end program_syscall
