// What the tracer knows of instructions and threads.
#pragma once

#include "config.h"
#include "tags.h"

// One per distinct instruction; what the profile says about code is gathered here.
struct instruction {
    uint64_t offset;
    uint64_t runs;
    uint64_t join; // Of a branch, for `branches.c`.
    uint32_t id;
    uint32_t last_site; // Spares a look-up while it keeps touching objects from one site.
    uint16_t image;
    uint8_t length;
    uint8_t role;
    uint8_t loaded; // Tags.
    uint8_t stored;
    uint8_t frame; // Tags stored in the frame of the function that holds this instruction.
    bool in_wrapper;
    bool starts_block;
    bool starts_function;
    bool is_push;
};

struct frame {
    uintptr_t slot;           // Where the return address lies.
    struct instruction *call; // NULL for a signal.
    uint64_t serial;
    uintptr_t highest_touched; // Of the addresses above it, by this call and those below.
    uintptr_t lowest_secret;   // Of the tagged bytes in it; `slot` if it has none.
    uint32_t caller;           // The node of the call tree from which the call was made.
    uint32_t chain;            // Interned at the first allocation below it.
    bool inside;               // The call was made inside the domain.
};

enum { LARGEST_FRAME = 8 << 20, MOST_FRAMES = 1 << 20, MOST_PENDING = 1024 };

// A hooked call that has not returned yet.
struct pending {
    const struct hook *hook;
    uintptr_t slot;
    uint64_t arguments[ARGUMENTS];
};

// Byte offsets into a thread's register tags.
enum {
    GPR_TAGS = 0,
    MMX_TAGS = 16 * 8,
    NO_TAGS = MMX_TAGS + 8 * 8, // Always clear: stands for an absent register.
    X87_TAGS = NO_TAGS + 8,     // One set for the whole register stack.
    FLAG_TAGS = 240,
    VECTOR_TAGS = 256,
    VECTOR_SIZE = 64,
    REGISTER_TAGS = VECTOR_TAGS + 32 * VECTOR_SIZE,
};

// Flags have four bytes of tags. The last stands for the AVX-512 mask that was written last.
#define FLAG_CARRY 0xffU
#define FLAG_OVERFLOW 0xff00U
#define FLAG_OTHERS 0xff0000U
#define FLAG_MASK 0xff000000U
#define EACH_FLAG 0x01010101U

#define GPR(name) (GPR_TAGS + 8 * (DR_REG_##name - DR_REG_RAX))

// Slots that the instrumentation reaches through DynamoRIO's segment register.
struct slots {
    uint64_t *next_record;
    uint64_t blocks_left;
    uint64_t minus_watched_slot; // Adding rsp gives 0 when the newest pending call returns.
    uint64_t saved_rcx;
    uint64_t scratch[2];
    uint8_t *next_value; // These two are for `leaks/capture.c`.
    uint64_t borrowed[3];
};

struct thread {
    _Alignas(64) uint8_t registers[REGISTER_TAGS];
    struct slots *slots;
    uint64_t *records;
    struct frame *frames;
    unsigned depth;
    unsigned in_allocator;
    uint32_t newest_object;
    uint32_t node;              // Of the call tree; 0 outside the domain.
    struct instruction *branch; // The one that led here, through any PLT entries.
    uint64_t join;              // The offset at which a secret branch stops steering.
    unsigned steered_blocks_left;
    unsigned pending_count;
    struct pending pending[MOST_PENDING];
    uint64_t system_call[6];
    struct thread *next_spare;
};

typedef uint32_t __attribute__((may_alias)) flag_tags;

static inline flag_tags *thread_flags(struct thread *thread) {
    return (flag_tags *)&thread->registers[FLAG_TAGS];
}

// Whether the instruction runs inside the domain: it is the domain's own, or was called from there.
static inline bool is_inside(const struct thread *thread, const struct instruction *at) {
    return at->role == ROLE_DOMAIN || (thread->depth && thread->frames[thread->depth - 1].inside);
}

void thread_call(struct thread *thread, struct instruction *call, uintptr_t slot);
void thread_return(struct thread *thread, uintptr_t slot);
// Tags were put at an address, which may lie in the newest frame.
void thread_note_tags(struct thread *thread, uintptr_t address);

// Counts calls on all threads, so that it orders frames and allocations.
extern uint64_t thread_serial;
