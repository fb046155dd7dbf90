// Numbers that the assembly in this folder shares with the C. `files.c` asserts the offsets.
#pragma once

#define MASKING_TARGETS 0
#define MASKING_TARGET_MASK 8
#define MASKING_IS_SINGLE_THREADED 16
#define MASKING_ERRNO_OFFSET 24
#define MASKING_CODE 32

#define TARGET_HASH 0x61c88647
#define TARGET_HASH_SHIFT 6

// After the causes of `layout.h`.
#define STOP_NO_COPY 8
#define STOP_BAD_ADDRESS 9
#define STOP_OFF_STACK 10
#define STOP_COROUTINE 11
#define STOP_RDRAND 12

// From the thread pointer.
#define XORSHIFT_STATE MASK_THREAD_STATE
#define RDRAND_TRIES (MASK_THREAD_STATE + 16)
