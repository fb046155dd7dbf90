// What the tracer of workloads knows of a thread, and of the code that it runs.
//
// *Own* code is that of a file which is neither the C library nor a model's, outside its PLT, and
// not picked by an IFUNC. All other code works for the own code that called it.
#pragma once

#include "../flow.h"
#include "../store.h"

// Each byte of a secret has the first tag. A plain copy, which only moves keep, has both.
enum { TAG_SECRET = 1, TAG_COPY = 2, COPY_TAGS = TAG_SECRET | TAG_COPY };

// A flow's traits.
enum { TRAIT_MOVES = 1, TRAIT_SAVES_REGISTER = 2, TRAIT_MAY_BE_LOCAL = 4 };

// The words that a call records. A jump through a slot has the first three, and a return its result
// as the second.
enum { RECORDED_SLOT, RECORDED_ARGUMENTS, RECORDED_TARGET = 4, WATCHED_ARGUMENTS = 3 };

// No block reaches further than this below the stack pointer that it starts with.
enum { STACK_MARGIN = 4096 };

enum { MOST_TAKEN = 8 };

// One memory operand of one instruction.
struct access {
    struct instruction *at;
    uint8_t size;
    bool loads;
    bool stores;
    bool saves_register;
};

// What an access found last time. While it stays in this range and `*guard` is `expected`, it
// touches nothing new.
struct memo {
    uintptr_t low;
    uintptr_t span;
    const uint64_t *guard;
    uint64_t expected;
    uintptr_t to_tags;      // Added to an address.
    uint64_t plain_index;   // An index with one of these tags only steers what it picks.
    uint64_t not_a_worker;  // Has the direct tags until the instruction is known to move secrets.
    uint64_t not_rewritten; // All ones until it has stored over bytes with the same tags.
    struct holder *holder;
};

// One block, reached through one context.
struct visit {
    uint64_t key;
    bool is_own;
    bool has_called;
    bool was_handed_secret;
    uint32_t callee_context;
    const struct code *last_target;
    const struct instruction *last_maker;
    struct memo memos[];
};

struct task;
typedef void replayer(struct task *task, const uint64_t *addresses, struct memo *memos);

struct code {
    replayer *replay;
    struct visit *visit; // The latest.
    uint32_t record_size;
    uint16_t access_count;
    uint16_t far_stores; // Those that seem to go elsewhere than to the frame.
    enum { ENDS_PLAINLY, ENDS_IN_CALL, ENDS_IN_JUMP, ENDS_IN_SLOT_JUMP, ENDS_IN_RETURN } ending;
    uint8_t last_recorded; // How many words the last flow records.
    bool is_direct_call;
    bool is_stub;      // Part of a PLT.
    bool picks;        // It leaves through a slot that an IFUNC filled.
    bool raises_stack; // It pops, or adds to the stack pointer.
    bool searches;     // It looks for a byte in a vector, as string functions do.
    bool has_run;
    unsigned memo_count;
    struct instruction *first;
    struct instruction *last;
    struct block *block;
    replayer *cut_replay; // For the first `cut_count` flows, after a fault.
    unsigned cut_count;
    // The registers that it computes with or stores before it has written them.
    struct operand taken[MOST_TAKEN];
    uint8_t taken_count;
    struct detail *details;            // For each flow, while leaks are checked.
    struct instruction *original_last; // What `last` stands for, if it is masked.
};

// A call that has not returned. The first of a thread stands for no call.
struct activation {
    uintptr_t slot;            // Where the return address lies.
    uint64_t path;             // A hash of this slot and call, and of all above.
    struct instruction *call;  // NULL for a signal.
    struct instruction *entry; // The first own instruction that ran in it.
    struct instruction *place; // Of the own function that has the frame, or NULL if none has.
    uint32_t entry_context;
    uint32_t context; // Differs once own code has left by a jump.
    uintptr_t lowest_secret;
    uintptr_t saved; // Tags from here up are those of the caller's registers.
    uint64_t accesses;
    uint64_t far_stores;
    uint64_t arguments[WATCHED_ARGUMENTS];
    uintptr_t strings[2]; // What a string function would have been given, until it is touched.
    unsigned reached; // One more than the depth of the frame last reported as reached from here.
    bool call_is_own;
    bool is_picked;
    bool in_model;
    bool in_sandbox;
};

struct awaited {
    const struct hook *hook;
    uintptr_t slot;
    uint64_t arguments[ARGUMENTS];
    uintptr_t pointer; // As it was on entry.
    size_t old_size;
    struct holder *old_holder;
};

enum { STORED_LINES = 256, LINE_BITS = 6, MOST_WRITTEN = 64 };

struct task {
    struct thread thread;
    // Between these two lies the running function's frame, whose tags are `frame_to_tags` away.
    uintptr_t frame_low;
    uintptr_t frame_high;
    uintptr_t frame_to_tags;
    uintptr_t frame_floor;
    // Constants for compiled code. In each byte: all tags but a copy's, and all but the direct
    // ones.
    uint64_t derived_bytes;
    uint64_t implicit_bytes;
    uint64_t taken_tags;                 // Of the registers that the newest block took.
    uint64_t stored_lines[STORED_LINES]; // Those that `values.c` already knows of.

    uintptr_t stack_pointer;
    uint64_t path; // The newest activation's.
    uint64_t key;  // Tells visits apart.
    uint64_t accesses;
    uint64_t far_stores;
    struct activation *top;
    struct activation *stack;
    struct activation *last_reached;
    const struct code *code; // The newest block.
    struct visit *visit;
    struct visit *leading; // It ended in an indirect branch, whose target has not run yet.
    struct instruction *leading_at;

    struct handed *handed;
    bool in_allocator;
    const struct hook *in_pool;    // The outermost of the pools' allocators that is running.
    uint64_t serial_at_pool_entry; // Also tells its calls apart.
    unsigned awaited_count;
    struct awaited awaited[MOST_PENDING];

    // These serve the check for leaks.
    uint8_t *values;
    const uint8_t *next_value;
    struct instruction *last_call; // Outside the C library and harden's runtime.
    unsigned written_count;
    struct written {
        struct instruction *at;
        uintptr_t start;
        uintptr_t end;
    } written[MOST_WRITTEN]; // To be judged at the end of the batch.

    uintptr_t thread_locals[MOST_IMAGES];
    bool knows_thread_locals;
    bool is_running;
    struct task *next;
};

extern struct task *tasks;

// What is kept for each instruction, by its id.
struct notes {
    struct holder *frame;
    struct candidate *candidate;
    uint64_t calls;
    uint64_t accesses;
    uint16_t first_hook; // With `hooks_end`, bounds those at this instruction once it is not 0.
    uint16_t hooks_end;
    bool is_worker;
    bool is_spill; // It stores to a mask share below the red zone, where that masks nothing.
};

extern struct notes *notes;

// The instruction that stands for what the running block makes the kernel do.
static inline struct instruction *task_last_instruction(const struct task *task) {
    return task->code->last;
}
