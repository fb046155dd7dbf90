// Follows a branch on a secret as far as the place where its two ways meet.
#pragma once

#include "flow.h"

void branches_start_steering(struct thread *thread, const struct block *block);
unsigned branches_count_steered(struct thread *thread, const struct block *block);

// Before a block: how many of its first flows run only because of how a secret branch went.
static inline unsigned branches_enter(struct thread *thread, const struct block *block) {
    return thread->steered_blocks_left ? branches_count_steered(thread, block) : 0;
}

static inline void branches_leave(struct thread *thread, const struct block *block) {
    if (*thread_flags(thread) & block->branch_flags & PICKING_TAGS * EACH_FLAG)
        branches_start_steering(thread, block);
}

// What such a flow stores is steered, and so is a constant that it puts in a register.
static inline bool branches_steer(const struct flow *flow) {
    return flow->output_count && (flow->outputs[0].record != IN_REGISTER || !flow->input_count);
}
