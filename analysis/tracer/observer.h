// What the shared files ask of the client that they are linked into. There are two clients: the one
// in this folder traces a model's driver, and the one in `workload/` a user's program.
#pragma once

#include "flow.h"

// Reads an entry that `config.c` does not know. Returns false if the client does not either.
bool observer_configure(const char *kind, struct fields *fields);

bool observer_ends_block(instr_t *instr);
// May change what `flow_describe` made of an instruction.
void observer_refine(instr_t *instr, struct flow *flow, opnd_t recorded[MOST_RECORDED]);
// Returns what stands for the block in its records.
void *observer_block(struct block *block, instrlist_t *code);
// May add code of its own to the block, which has the rest of its instrumentation.
void observer_instrument(void *context, instrlist_t *code, void *observed);

// Replays what a thread recorded, and so moves tags. The caller holds the lock. Unless `faulted` is
// NULL, the newest block ran only as far as the instruction at that offset.
void observer_replay(struct thread *thread, const uint64_t *faulted);

void observer_load(struct thread *thread, struct instruction *at, uintptr_t address, size_t size);
// These two also move the tags.
void observer_fill(struct thread *thread, struct instruction *at, uintptr_t address, size_t size,
                   uint8_t tags);
void observer_copy(struct thread *thread, struct instruction *at, uintptr_t to, uintptr_t from,
                   size_t size);
void observer_saved_vectors(struct thread *thread, const struct flow *flow, uintptr_t area);
