// A new thread returns from `clone` on another stack, so this hook must leave the stack alone.
#include "../domain.inc"
#include "../kernel_call.inc"

#include <sys/syscall.h>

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
