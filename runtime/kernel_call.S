// See `kernel_call.h`.
#include "domain.inc"
#include "kernel_call.inc"

#include <sys/syscall.h>

    .globl kernel_call_return
    .hidden kernel_call_return
function kernel_call
    make_system_call kernel_call_return
end kernel_call

function kernel_signal_return
    mov eax, SYS_rt_sigreturn
    syscall
end kernel_signal_return
