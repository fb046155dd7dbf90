// What masked code and the runtime agree on. `src/mask.rs` has the same numbers for the rewriter,
// and `docs/masking.md` the reasons.
//
// A masked byte is the XOR of two shares: the data share at an ordinary address, and the mask share
// MASK_DISTANCE above it. The program holds neither address, but an *alias* that lies MASK_BASE
// below the first. That is a negative number, in the kernel's half, so an access that knows nothing
// of masks faults. The gs base is MASK_BASE, so `gs:[alias]` is the data share.
#pragma once

#define MASK_BASE 0x7ffffc000000
// No multiple of a page, because a load waits for each store with the same low 12 bits.
#define MASK_DISTANCE 0x40000800

#define MASK_GENERATOR_AES 0
#define MASK_GENERATOR_XORSHIFT 1
#define MASK_GENERATOR_RDRAND 2

// Each thread's generator, in a part of its control block that glibc does not use, and so at a
// fixed distance from fs. A pad is used once and then advanced, all its lanes alike: by `vaesenc`
// with the pad key, or by `vpaddq` with it for the other generators, which make both its halves
// odd.
#define MASK_PAD_16 0x180
#define MASK_PAD_KEY 0x190
#define MASK_PAD_32 0x1a0
#define MASK_PAD_64 0x1c0
// For AES, the 16-byte pad is first advanced, and then starts a sequence of masks: each is
// `vaesenc` of the last and this key.
#define MASK_STEP_KEY 0x200
// The runtime's own.
#define MASK_THREAD_STATE 0x210
#define MASK_THREAD_END 0x280

// Masked code spills registers to the mask shares of this many bytes below rsp, less the red zone.
#define MASK_SPILL_DEPTH 2048

// A page in each masked file, which the runtime fills and seals.
//
// The sign bit while the process has one thread, and 0 from then on. Masked code reaches shares
// itself only if a pointer has this bit, and tests again after each call.
#define MASK_LINK_ALONE 0
// `call [link]` with the target in r11. It reads the `mask_call` at the return address.
#define MASK_LINK_CALL 8
// Likewise for a tail jump, which passes every argument register and takes only `stack_words`.
#define MASK_LINK_JUMP 56
// Likewise, but keeps every register except those of the result. The target is in a second `nop`
// after the `mask_call`, as a distance from the end of that one.
#define MASK_LINK_CALL_KEEPING 16
// Stops the program. It is called, with the cause in r11d.
#define MASK_LINK_STOP 24
#define MASK_STOP_INSTRUCTION 0 // The instruction cannot be masked, and its operand is.
#define MASK_STOP_JUMP 1        // Control goes to code that has no masked copy.
#define MASK_STOP_SYSTEM_CALL 2 // A `syscall` instruction gave EFAULT.

// The rest are *helpers*. They are called 128 bytes below the caller's rsp and return by `ret 128`.
// They may change the flags, r10, and xmm11 to xmm15 at any width, and nothing else. They are safe
// among threads, and put no secret in memory unmasked.
//
// Leaves a new mask in both halves of xmm15, and changes no flag or general register.
#define MASK_LINK_FRESH 32
// `rep movsb` and `rep stosq` upwards, on either kind of memory. The second counts rcx in bytes,
// and repeats the eight bytes of rax.
#define MASK_LINK_COPY 40
#define MASK_LINK_FILL 48
// Tables by the base-2 logarithm of the size. An alias of any alignment is in r11, and the value in
// the low bytes of xmm15, ymm15 or zmm15. A load zeroes the rest.
#define MASK_LINK_LOAD 64   // 1 to 64 bytes
#define MASK_LINK_STORE 128 // 1 to 64 bytes
// A load and a store that are one atomic step, with only work on registers between them.
#define MASK_LINK_ACQUIRE 192 // 1 to 16 bytes
#define MASK_LINK_RELEASE 256 // 1 to 16 bytes

#ifndef __ASSEMBLER__
#include <stdint.h>

#define MASK_NOTE_FORMAT "harden-mask 1 at %lx"

// The note gives its address. All are addresses in the file.
struct mask_image {
    uint32_t generator;
    uint32_t links;
    uint32_t code;
    uint32_t code_size;
    uint32_t entries;
    uint32_t entry_count;
    uint32_t origins;
    uint32_t origin_count;
    uint32_t variables;
    uint32_t variable_count;
    uint32_t pointers; // Addresses of words that point into a variable, and are to hold its alias.
    uint32_t pointer_count;
};

// A function or a stub, and the masked code that a call of it comes to. Sorted by `from`.
struct mask_entry {
    uint32_t from;
    uint32_t copy;
    uint32_t level; // If not 0, the stub's gate has work to do at every other level.
};

// From `copy` up to the next of these, the code stands for the instruction at `original` or for a
// few after it that touch no memory. There is one at each return address. Only at `copy` itself is
// no instruction half done. Sorted by `copy`.
struct mask_origin {
    uint32_t copy;
    uint32_t original;
};

// Pages of secret variables. At start-up their bytes move to masked memory, and they are closed.
struct mask_variables {
    uint32_t start;
    uint32_t size;
    uint32_t slot; // A word that is to hold the alias of `start`.
};

// A `nop` after a call, which tells code that is not masked what it needs of the caller's. Without
// one, that is every argument register and nothing of the stack.
struct __attribute__((packed)) mask_call {
    uint8_t opcode[3]; // 0f 1f 80
    uint8_t stack_words;
    uint8_t arguments; // The low three bits count general registers; see below for the others.
    uint8_t mark[2];   // "mk"
};
#endif

#define MASK_CALL_VECTORS 8  // xmm0 to xmm7 may hold arguments.
#define MASK_CALL_IN_GATE 16 // The stack holds what the gate has copied.
