// Walks the program's stack. Each return address is looked up once, and then costs one probe.
#pragma once

#include "sandbox.h"

#pragma GCC visibility push(hidden)

// What kind of code a return address leads to.
enum origin {
    OF_PROGRAM,
    OF_RUNTIME,
    OF_SYSTEM, // The C library or the dynamic linker, which keep what they allocate.
    OF_GIVER,  // One of its functions that allocate for their caller.
    OF_THROW,  // What makes exceptions, which the unwinder reads on both sides.
};

// What is known of a return address, below one chain of calls.
struct frame {
    uintptr_t address;
    const struct frame *inner; // The call before it in an allocation's chain, or NULL.
    uint64_t place;
    const struct variable *variables;
    uint32_t size; // From the base register to the caller's stack pointer. 0 ends a walk.
    int32_t saved_rbp;
    uint16_t variable_count;
    uint16_t argument_bytes;
    uint8_t origin;
    bool base_is_rbp;
    bool knows_arguments;
    bool has_run;
    struct site {
        uint64_t key;
        struct arena *arena; // NULL while the chain is undecided.
        uint8_t allocator;   // The origin of the outermost call so far, until one is the program's.
        bool is_unseen;
        bool is_withheld;
    } site;
};

struct walk {
    uintptr_t rsp; // Just above the return address.
    uintptr_t rbp;
    struct frame spare; // For when the table is full.
};

static inline void walk_start(struct walk *walk, const uintptr_t *saved_rbp) {
    walk->rsp = (uintptr_t)(saved_rbp + 2);
    walk->rbp = *saved_rbp;
}

// Returns false at the end of the stack, at a gate, and where the unwind tables do not help.
static inline bool walk_step(struct walk *walk, const struct frame *frame) {
    uintptr_t above = (frame->base_is_rbp ? walk->rbp : walk->rsp) + frame->size;
    if (!frame->size || (above <= walk->rsp && frame->origin != OF_RUNTIME))
        return false;
    // A gate may have closed the domain that its caller runs in.
    if (frame->origin == OF_RUNTIME && is_on_protected_stack(above) &&
        any_stack_at(above) >= thread.level)
        return false;
    if (frame->saved_rbp)
        walk->rbp = *(const uintptr_t *)(above + frame->saved_rbp);
    walk->rsp = above;
    return true;
}

// walk.c
void walk_prepare(void);
// `decide` fills in the site of a new one. NULL if there is no room for that.
const struct frame *walk_below(struct walk *walk, const struct frame *inner,
                               void (*decide)(struct frame *));
const struct frame *walk_frame(struct walk *walk);

// frames.c
void frames_prepare(void);
void frame_describe(struct frame *frame);
uint64_t fact_for(uint64_t key); // 0 if there is none.

#pragma GCC visibility pop
