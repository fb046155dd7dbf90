// What libc and ld.so call in place of their `mmap` system call. It keeps the general registers
// that the kernel would.
#include "../domain.inc"

#include <sys/syscall.h>

#define PROT_EXEC 4

function checked_mmap
    test dl, PROT_EXEC
    jnz .Lcode
    mov eax, SYS_mmap
    syscall
    ret
.Lcode:
    push_frame
    and rsp, -16
    .irp register, rdi, rsi, rdx, r10, r8, r9
    push \register
    .endr
    mov rcx, r10
    call code_map
    .irp register, r9, r8, r10, rdx, rsi, rdi
    pop \register
    .endr
    pop_frame
    ret
end checked_mmap
