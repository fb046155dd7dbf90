// The tree of calls among the domain's functions. Other code counts for the function that called
// it.
#pragma once

#include "flow.h"
#include "store.h"

// One function, reached by one path. A tail call makes a node as any other call does.
struct node {
    uint32_t parent;
    uint32_t branch; // The instruction that led here, or 0 if that lay outside the domain.
    uint32_t function;
    uint32_t last_child;
    uint64_t calls;
    uint64_t accesses;
    uint64_t secret_accesses; // Those that moved long-term secrets.
    bool holds_long_term;     // Its frame held a long-term secret.
    bool reaches_up;          // It, or something that it called, touched a frame above its own.
    bool calls_program;
};

struct calls {
    struct node *nodes; // Node 0 stands for all that runs outside the domain.
    uint32_t count;
    struct map touches; // Node << 32 | context, for each kind of object that a node touched.
};

extern struct calls calls;

void calls_start(void);
void calls_enter(struct thread *thread, const struct instruction *entry);
// Before the newest frame is dropped.
void calls_leave(struct thread *thread);

static inline void calls_run_block(struct thread *thread, const struct block *block) {
    const struct instruction *first = block->instructions[0];
    if (first->starts_function)
        calls_enter(thread, first);
    struct node *node = &calls.nodes[thread->node];
    node->accesses += block->access_count;
    node->calls_program |= first->role == ROLE_PROGRAM;
    if (!block->is_thunk || first->starts_function)
        thread->branch = block->instructions[block->instruction_count - 1];
}
