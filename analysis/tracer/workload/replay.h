// Replays what a thread recorded. Callers hold the tracer's lock.
#pragma once

#include "task.h"

void replay_records(struct task *task);

// Likewise, but the newest block got only as far as the instruction at `offset`, which faulted.
void replay_until_fault(struct task *task, uint64_t offset);
