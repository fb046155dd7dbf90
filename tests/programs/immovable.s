# One function for each reason to stay. Each adds a bit to main's result, which is then 0.
	.intel_syntax noprefix
	.text

	.macro function name
	.globl \name
	.type \name, @function
\name:
	.cfi_startproc
	.endm

function main
	push rbx
	.cfi_def_cfa_offset 16
	call own_address
	mov ebx, eax
	xor edi, edi
	call transaction
	or ebx, eax
	mov edi, 1
	call computed_jump
	or ebx, eax
	lea rdx, [rip + no_room]
	mov eax, 8
	call rdx
	or eax, ebx
	xor eax, 15
	pop rbx
	.cfi_def_cfa_offset 8
	ret
	.cfi_endproc

function no_room
	ret
	.cfi_endproc

function own_address
	call 1f
1:	pop rax
	lea rdx, [rip + 1b]
	cmp rax, rdx
	sete al
	movzx eax, al
	ret
	.cfi_endproc

function transaction
	test edi, edi
	jz 1f
	xbegin 1f
	xend
1:	mov eax, 2
	ret
	.cfi_endproc

function computed_jump
	xor eax, eax
	lea rdx, [rip + 1f]
	lea rdx, [rdx + rdi*2]
	jmp rdx
1:	inc eax
	inc eax
	inc eax
	inc eax
	inc eax
	ret
	.cfi_endproc

	.section .note.GNU-stack, "", @progbits
