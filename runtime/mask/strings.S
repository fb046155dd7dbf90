// Stand-ins for the C library's functions on memory and strings. Masked code enters them with
// secrets in any register, so they save none. Without an alias they go on to the C library's, which
// are written in assembly and save none either.
#include "shares.inc"

// A signal may arrive anywhere between the helpers that they call.
    .text

.macro unless_masked name, first, second
    .ifb \second
    test \first, \first
    .else
    mov r10, \first
    or r10, \second
    .endif
    js .Lmasked\@
    jmp [rip + \name@GOTPCREL]
.Lmasked\@:
.endm

// To xmm15, from either kind of memory. Clobbers r10, r11 and xmm11 to xmm14.
.macro load_share size, at:vararg
    lea r11, [\at]
    test r11, r11
    js .Lmasked\@
    .if \size == 1
    movzx r10d, byte ptr [r11]
    vmovd xmm15, r10d
    .else
    vmovdqu xmm15, [r11]
    .endif
    jmp .Lloaded\@
.Lmasked\@:
    call_helper mask_load_\size
.Lloaded\@:
.endm

// Also `memcpy`, since the two may have one address.
function mask_memmove
    unless_masked memmove, rdi, rsi
    mov r9, rdi
// Returns r9.
.Lmove:
    mov rcx, rdx
    mov rax, rdi
    sub rax, rsi
    cmp rax, rdx
    jb .Lbackwards
    call mask_copy_up
    mov rax, r9
    ret
    .irp size, 16, 1
.Lback_\size:
    sub rcx, \size
    lea r11, [rsi + rcx]
    call_helper mask_load_\size
    lea r11, [rdi + rcx]
    call_helper mask_store_\size
    .if \size == 16
.Lbackwards:
    cmp rcx, 16
    jae .Lback_16
    jrcxz .Lmoved
    .endif
    .endr
    jmp .Lbackwards
.Lmoved:
    mov rax, r9
    ret
end mask_memmove

function mask_mempcpy
    unless_masked mempcpy, rdi, rsi
    lea r9, [rdi + rdx]
    jmp .Lmove
end mask_mempcpy

function mask_bzero
    mov rdx, rsi
    xor esi, esi
    jmp mask_memset
end mask_bzero

function mask_memset
    unless_masked memset, rdi
    mov r9, rdi
    mov rcx, rdx
    movzx r11d, sil
    mov rax, 0x0101010101010101
    imul r11, rax
    call mask_fill_up
    mov rax, r9
    ret
end mask_memset

// Leaves in rax the distance from rdi to the first byte that is in xmm8 or in xmm9, or rdx if there
// is none before that. It reads aligned blocks, and keeps rdi, rsi, rdx and r9.
function find
    xor eax, eax
    test rdx, rdx
    jz .Lfound
    mov ecx, edi
    and ecx, 15
    sub rax, rcx
.Lnext_block:
    load_share 16, rdi + rax
    vpcmpeqb xmm14, xmm15, xmm8
    vpcmpeqb xmm15, xmm15, xmm9
    vpor xmm15, xmm15, xmm14
    vpmovmskb r8d, xmm15
    shrx r8d, r8d, ecx
    add rax, rcx
    // What lies past the end must not steer a branch.
    mov r10, rdx
    sub r10, rax
    mov r11d, 16
    cmp r10, r11
    cmova r10d, r11d
    bzhi r8d, r8d, r10d
    bsf r8d, r8d
    jnz .Lin_block
    sub rax, rcx
    xor ecx, ecx
    add rax, 16
    cmp rax, rdx
    jb .Lnext_block
    mov rax, rdx
.Lfound:
    ret
.Lin_block:
    add rax, r8
    ret
end find

.macro seek_byte register
    vmovd \register, esi
    vpbroadcastb \register, \register
.endm

// Like `find`, for the end of a string.
function find_end
    vpxor xmm8, xmm8, xmm8
    vpxor xmm9, xmm9, xmm9
    jmp find
end find_end

function mask_strlen
    unless_masked strlen, rdi
    mov rdx, -1
    jmp find_end
end mask_strlen

function mask_strnlen
    unless_masked strnlen, rdi
    mov rdx, rsi
    jmp find_end
end mask_strnlen

function mask_memchr
    unless_masked memchr, rdi
    seek_byte xmm8
    vmovdqa xmm9, xmm8
    call find
    xor ecx, ecx
    cmp rax, rdx
    lea rax, [rdi + rax]
    cmove rax, rcx
    ret
end mask_memchr

function mask_strchrnul
    unless_masked strchrnul, rdi
    seek_byte xmm8
    vpxor xmm9, xmm9, xmm9
    mov rdx, -1
    call find
    add rax, rdi
    ret
end mask_strchrnul

function mask_strchr
    unless_masked strchr, rdi
    call mask_strchrnul
    load_share 1, rax
    vmovd edx, xmm15
    xor ecx, ecx
    cmp dl, sil
    cmovne rax, rcx
    ret
end mask_strchr

function mask_strrchr
    unless_masked strrchr, rdi
    xor r9d, r9d
.Lnext_match:
    call mask_strchr
    test rax, rax
    jz .Llast_match
    mov r9, rax
    lea rdi, [rax + 1]
    test sil, sil
    jnz .Lnext_match
.Llast_match:
    mov rax, r9
    ret
end mask_strrchr

// Leaves the bytes at rcx of the two sides in eax and r8d.
.macro load_bytes
    load_share 1, rdi + rcx
    vmovd eax, xmm15
    load_share 1, rsi + rcx
    vmovd r8d, xmm15
.endm

function mask_memcmp
    unless_masked memcmp, rdi, rsi
    xor ecx, ecx
.Lnext_blocks:
    lea r9, [rcx + 16]
    cmp r9, rdx
    ja .Lnext_bytes
    load_share 16, rdi + rcx
    vmovdqa xmm8, xmm15
    load_share 16, rsi + rcx
    vpxor xmm8, xmm8, xmm15
    vptest xmm8, xmm8
    jnz .Lnext_bytes
    mov rcx, r9
    jmp .Lnext_blocks
.Lnext_bytes:
    xor eax, eax
    cmp rcx, rdx
    je .Lcompared
    load_bytes
    inc rcx
    sub eax, r8d
    jz .Lnext_bytes
.Lcompared:
    ret
end mask_memcmp

function mask_strcmp
    unless_masked strcmp, rdi, rsi
    mov rdx, -1
    jmp mask_strncmp
end mask_strcmp

function mask_strncmp
    unless_masked strncmp, rdi, rsi
    xor ecx, ecx
.Lnext_characters:
    xor eax, eax
    cmp rcx, rdx
    je .Lordered
    load_bytes
    inc rcx
    sub eax, r8d
    jnz .Lordered
    test r8d, r8d
    jnz .Lnext_characters
.Lordered:
    ret
end mask_strncmp

// Leaves in rax the length of the string at rsi, up to rdx.
.macro measure_source
    xchg rdi, rsi
    call find_end
    xchg rdi, rsi
.endm

function mask_strcpy
    unless_masked strcpy, rdi, rsi
    mov rdx, -1
    measure_source
    lea rdx, [rax + 1]
    jmp mask_memmove
end mask_strcpy

function mask_stpcpy
    unless_masked stpcpy, rdi, rsi
    mov rdx, -1
    measure_source
    lea rdx, [rax + 1]
    lea r9, [rdi + rax]
    jmp .Lmove
end mask_stpcpy

function mask_strncpy
    unless_masked strncpy, rdi, rsi
    measure_source
    mov r9, rdi
    sub rdx, rax
    vmovq xmm8, rdx
    mov rcx, rax
    call mask_copy_up
    vmovq rcx, xmm8
    xor eax, eax
    call_helper mask_fill
    mov rax, r9
    ret
end mask_strncpy

// The form under _FORTIFY_SOURCE, which also gets the room that the destination has.
.macro checked name, size=rdx, room=rcx
function mask_\name\()_chk
    cmp \size, \room
    jbe mask_\name
    jmp [rip + __chk_fail@GOTPCREL]
end mask_\name\()_chk
.endm

    checked memmove
    checked mempcpy
    checked memset
    checked strncpy
    checked bzero, rsi, rdx

    .irp name, strcpy, stpcpy
function mask_\name\()_chk
    test rdx, rdx
    jz .Lno_room_\name
    measure_source
    cmp rax, rdx
    jb mask_\name
.Lno_room_\name:
    jmp [rip + __chk_fail@GOTPCREL]
end mask_\name\()_chk
    .endr
