// Replays what a thread recorded while leaks are checked. It keeps no stack of calls, since a
// hardened program changes stacks at each gate.
#pragma once

#include "../workload/task.h"

void follow_start_thread(struct task *task, void *context);
// Only the first `count` flows of the block ran.
void follow_block(struct task *task, const struct code *code, const uint64_t *record,
                  unsigned count);
void follow_end_batch(struct task *task);

// `at` has written a range, or is about to. The tags are set.
void follow_range(struct task *task, struct instruction *at, uintptr_t start, size_t size);
