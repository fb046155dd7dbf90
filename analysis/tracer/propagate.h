// Replays what a thread recorded, and so moves tags. Callers hold the tracer's lock.
#pragma once

#include "flow.h"

// A buffer holds this many blocks of at most BLOCK_INSTRUCTIONS.
enum { BUFFERED_BLOCKS = 512, BLOCK_INSTRUCTIONS = 256 };

void propagate_records(struct thread *thread);

// Forgets the newest block from the instruction at `offset` on, because that one faulted.
void propagate_until_fault(struct thread *thread, uint64_t offset);

// For gathers, scatters and masked stores, which are about to run in `state`.
void propagate_scattered(struct thread *thread, struct instruction *at, instr_t *instr,
                         dr_mcontext_t *state);

// Moves tags between the vector registers and an FXSAVE area, or an XSAVE area if `extended`.
void propagate_saved_vectors(struct thread *thread, uintptr_t area, bool extended, bool saving);
