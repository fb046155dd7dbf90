// Heap objects, frames and globals: who made them, what they held and who touched them.
#pragma once

#include "shadow.h"
#include "thread.h"

// A node of the calling-context tree. A chain is a node with its ancestors: the calls made by the
// domain's own code, innermost first, back to where the domain was entered.
struct chain {
    struct instruction *call;
    uint32_t parent;
    uint32_t length;
    uint32_t contexts[2]; // Indexed by `in_system`.
};

// All objects that were allocated through one chain.
struct context {
    uint32_t chain;
    uint32_t site;   // The innermost call outside the allocator's wrappers.
    bool in_system;  // The C library allocated on the chain's behalf.
    bool handed_out; // The program touched one.
    bool received;   // One was filled from a socket.
    bool wiped;      // The library wiped one.
    uint8_t tags;
    uint8_t longest_run;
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
    uint8_t tags;
    uint8_t longest_run;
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
void objects_declassify(uintptr_t address, size_t size);

// Called for every load and store, so the usual cases are decided here.
static inline void objects_accessed(struct thread *thread, struct instruction *at,
                                    uintptr_t address, size_t size) {
    uint32_t owner = *shadow_owner(address);
    if ((owner && objects.all[owner].site != at->last_site) || !is_inside(thread, at))
        objects_note_access(thread, at, address, size);
}
