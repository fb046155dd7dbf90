// Moves tags for all that is no plain data flow: string instructions, masks and saved registers.
#pragma once

#include "flow.h"

// For the kinds of flow after FLOW_RETURN.
void special_run(struct thread *thread, const struct flow *flow, const uint64_t *addresses);

// How far the vector registers reach in the area that a flow saves them to.
size_t special_saved_size(const struct flow *flow);

// For gathers, scatters and masked stores, which are about to run in `state`.
void special_scattered(struct thread *thread, struct instruction *at, instr_t *instr,
                       dr_mcontext_t *state);

// Moves tags between the registers and the `ucontext_t` at `address`.
void special_signal_frame(struct thread *thread, uintptr_t address, bool saving);
