// Offsets that the assembly shares with the C. `start.c` asserts them.
#pragma once

#define SEALED_KEY_BITS 0
#define SEALED_OTHER_BITS 4
#define SEALED_CLOSED 8
#define SEALED_CONNECTION 12
#define SEALED_OPEN 16
#define SEALED_GATE_COUNT 20
#define SEALED_GATES 24
#define SEALED_STACKS 32
#define SEALED_STACKS_SIZE 40
#define SEALED_VECTORS 48
#define SEALED_USES_PERMISSIONS 52
#define SEALED_BIASES 56
#define SEALED_PROGRAM_BITS 568

#define VECTORS_SSE 0
#define VECTORS_AVX 1
#define VECTORS_AVX512 2

// How many domains are open: none, that of connection secrets, or that of long-term ones too.
#define LEVEL_OUTSIDE 0
#define LEVEL_CONNECTION 1
#define LEVEL_LONG_TERM 2

#define THREAD_LEVEL 0
#define THREAD_CALLER 8
#define THREAD_CONNECTION_TOP 16
#define THREAD_LONG_TERM_TOP 24
#define THREAD_CROSSING 32
#define THREAD_INTERRUPTION 56
#define THREAD_DIVERTED_RETURN 64
#define THREAD_SITE_FRAME 72
#define THREAD_OWN_DIVERTED 80
#define THREAD_HELD 88
#define THREAD_DELIVERING 92

// Where a `table_gate`, read as one word, has its flags and its `lent_bytes`.
#define MANY_ARGUMENTS_BIT 40
#define WIDE_RESULT_BIT 41
#define RAISES_BIT 42
#define LOWERS_BIT 43
#define NO_ARGUMENTS_BIT 44
#define PAIR_RESULT_BIT 45
#define LENT_BIT 48

// The word that a stub gives `own_gate`: a gate's number, the arguments to look at, and what to do.
#define OWN_NUMBER_MASK 0x3ffff
#define OWN_CHECKED_BIT 18
#define OWN_CHECKED_MASK (0x3f << OWN_CHECKED_BIT)
#define OWN_KIND_BIT 24
#define OWN_OPENS 0
#define OWN_CLOSES 1
#define OWN_PLAIN 2
#define OWN_POOL (1 << 26)
#define OWN_KEEPS_VECTORS (1 << 27)
#define OWN_FEW_ARGUMENTS (1 << 28)
#define OWN_MANY_ARGUMENTS (1 << 29)
#define OWN_PASSES_VECTORS (1 << 30)

// The first gates, one for each domain, lead to `run_service`.
#define SERVICE_GATES 2

#define FEW_ARGUMENT_BYTES 128
#define MANY_ARGUMENT_BYTES 1024

// What a gate keeps on the caller's stack, below the saved rbp. An inner gate adds a `crossing`.
#define GATE_FRAME_SIZE 64
#define INNER_FRAME_SIZE 80

#define RED_ZONE 128
#define SIGNAL_TRAP 5
#define SIGNAL_FAULT 11
#define UCONTEXT_RSP 160
#define FRAME_HELD 240
#define INTERRUPTION_SIZE 1216
#define INTERRUPTION_POSITION 8
#define INTERRUPTION_CALLER 32
#ifdef MASKED
#define SUSPENSION_SIZE 304
#else
#define SUSPENSION_SIZE 48
#endif
#define VFORK 58
