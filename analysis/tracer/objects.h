// Heap objects, frames and globals: who made them, what they held and who touched them.
#pragma once

#include "calls.h"
#include "shadow.h"

// A node of the calling-context tree. A chain is a node with its ancestors: the calls made by the
// domain's own code, innermost first, back to where the domain was entered.
struct chain {
    struct instruction *call;
    uint32_t parent;
    uint32_t length;
};

// All objects that were allocated through one chain, at one node of the call tree. Only the node
// tells apart callers that ended in a tail call.
struct context {
    uint32_t chain;
    uint32_t node;
    uint32_t site;   // The innermost call outside the allocator's wrappers.
    bool in_system;  // The C library allocated on the chain's behalf.
    bool handed_out; // The program touched one.
    bool received;   // One was filled from a socket.
    bool wiped;      // The library wiped one.
    uint8_t tags;
    uint8_t longest_run;
    bool long_term;       // A long-term secret of the shortest length lay there.
    uint32_t owner_depth; // Calls of the chain up to the one whose frame outlived them all.
    uint64_t count;
};

struct object {
    uintptr_t start;
    size_t size;
    uint64_t serial;
    struct thread *thread;
    uint32_t depth;
    uint32_t context;
    uint32_t previous; // What it was before `realloc`, or the next free record.
    uint32_t site;
    uint32_t last_node; // Spares a look-up while one node of the call tree keeps touching it.
    uint8_t tags;
    uint8_t longest_run;
    bool long_term; // A long-term secret of the shortest length lay there.
    bool handed_out;
    bool received;
    bool wiped;
};

struct objects {
    struct chain *chains;
    struct context *contexts;
    struct object *all;
    uint32_t chain_count;
    uint32_t context_count;
    uint32_t count;
    struct map accesses;        // Instruction id << 32 | site.
    struct map fields;          // Sizes, by site and offset.
    struct map secret_globals;  // Image << 48 | offset, to longest run << 8 | tags.
    struct map touched_globals; // Likewise: the domain's globals that the program touched.
};

extern struct objects objects;

void objects_start(void);
void objects_finish(void);

void object_allocated(struct thread *thread, uintptr_t start, size_t size, uintptr_t old_start);
void object_freed(struct thread *thread, uintptr_t start);

// The object that holds an address, or NULL.
struct object *object_at(uintptr_t address);

void objects_note_access(struct thread *thread, struct instruction *at, uintptr_t address,
                         size_t size);
void objects_note_secret(struct thread *thread, struct instruction *at, uintptr_t address,
                         size_t size, uint8_t tags);
// Gives the tagged bytes of a range new tags.
void objects_note_field(uintptr_t address, size_t size);
void objects_declassify(uintptr_t address, size_t size, uint8_t tags);

// Called for every load and store, so the usual cases are decided here.
static inline void objects_accessed(struct thread *thread, struct instruction *at,
                                    uintptr_t address, size_t size) {
    uint32_t owner = *shadow_owner(address);
    const struct object *object = &objects.all[owner];
    if (!owner && thread->depth) {
        struct frame *frame = &thread->frames[thread->depth - 1];
        if (address > frame->highest_touched && address - frame->slot < LARGEST_FRAME)
            frame->highest_touched = address;
    }
    if ((owner && (object->site != at->last_site || object->last_node != thread->node)) ||
        !is_inside(thread, at))
        objects_note_access(thread, at, address, size);
}
