// See `kernel_call.h`.
#include "domain.inc"
#include "kernel_call.inc"

    .globl kernel_call_return
    .hidden kernel_call_return
function kernel_call
    make_system_call kernel_call_return
end kernel_call
