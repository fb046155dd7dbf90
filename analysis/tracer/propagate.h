// Replays what a thread recorded, and so moves tags. Callers hold the tracer's lock.
#pragma once

#include "flow.h"

void propagate_records(struct thread *thread);

// Forgets the newest block from the instruction at `offset` on, because that one faulted.
void propagate_until_fault(struct thread *thread, uint64_t offset);
