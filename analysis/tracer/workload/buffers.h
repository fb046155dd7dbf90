// The paths and structures that system calls read or fill, other than the data that they move.
#pragma once

#include "task.h"

void buffers_touch(struct task *task, int number);
// After a call that succeeded: what the kernel wrote is no secret.
void buffers_clear(struct task *task, int number, int64_t result);
