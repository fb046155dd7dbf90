// What system calls do to memory.
#pragma once

#include "task.h"

// The arguments are in `task->thread.system_call`.
void transfers_before(struct task *task, int number);
void transfers_after(struct task *task, int number, int64_t result);
