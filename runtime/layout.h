// Offsets that the assembly shares with the C. `start.c` asserts them.
#pragma once

#define SEALED_KEY_BITS 0
#define SEALED_OTHER_BITS 4
#define SEALED_OPEN 8
#define SEALED_CLOSED 12
#define SEALED_GATE_COUNT 16
#define SEALED_VECTORS 20
#define SEALED_GATES 24
#define SEALED_STACKS 32
#define SEALED_STACKS_SIZE 40
#define SEALED_BIASES 48

#define VECTORS_SSE 0
#define VECTORS_AVX 1
#define VECTORS_AVX512 2

#define THREAD_INSIDE 0
#define THREAD_TOP 8
#define THREAD_CALLER 16

// Where a `table_gate`, read as one word, has its flags and its `lent_bytes`.
#define MANY_ARGUMENTS_BIT 40
#define WIDE_RESULT_BIT 41
#define LENT_BIT 48

#define FEW_ARGUMENT_BYTES 128
#define MANY_ARGUMENT_BYTES 1024

// What a gate keeps on the caller's stack, below the saved rbp.
#define GATE_FRAME_SIZE 64

#define RED_ZONE 128
#define UCONTEXT_RSP 160
#define INTERRUPTION_SIZE 1216
