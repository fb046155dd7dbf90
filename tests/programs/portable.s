# main copies a large block of generated code, and returns what the copy does, which is 0.
# With STRAY defined, a constant in the block spells a WRPKRU.
	.intel_syntax noprefix
	.text

	.globl main
main:
	.cfi_startproc
	push rbx
	.cfi_def_cfa_offset 16
	xor edi, edi
	mov esi, offset block_size
	mov edx, 7
	mov ecx, 0x22
	mov r8, -1
	xor r9d, r9d
	call mmap@PLT
	mov rdi, rax
	lea rsi, [rip + block]
	mov edx, offset block_size
	call memcpy@PLT
	call rax
	pop rbx
	.cfi_def_cfa_offset 8
	ret
	.cfi_endproc

	.type block, @function
block:
	call last
	sub eax, 1
.ifdef STRAY
	add eax, 0xef010f
	sub eax, 0xef0100
	sub eax, 0xf
.endif
	ret

	.fill 0x50000, 1, 0xcc

	.type last, @function
last:
	mov eax, 1
	ret
	block_size = . - block

	.section .note.GNU-stack, "", @progbits
