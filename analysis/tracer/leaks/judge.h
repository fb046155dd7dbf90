// Decides which writes are leaks, and counts them by instruction.
#pragma once

#include "../workload/task.h"

// `at` wrote from `start` to `end`, within one block, which now holds `value`. The tags are set.
void judge_write(struct task *task, struct instruction *at, uintptr_t start, uintptr_t end,
                 const void *value);
// The same for any range that memory still holds. `at` is NULL for the kernel, whose writes only
// add to the history.
void judge_range(struct task *task, struct instruction *at, uintptr_t start, uintptr_t end);

// Tagged bytes are about to be overwritten, so the leaks that wrote them stand.
void judge_overwritten(uintptr_t start, uintptr_t end);
// They turned out to be public, so those writes were none.
void judge_declassified(uintptr_t start, uintptr_t end);

// Sends the counts that have changed.
void judge_flush(void);
