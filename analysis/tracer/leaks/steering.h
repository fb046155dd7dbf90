// `branches.h` for any code, masked or not.
#pragma once

#include "../workload/task.h"

// Finds the stock instructions that those of a new block stand for, if it is masked.
void steering_prepare(struct code *code);

// How many of the block's first flows run only because of how a secret branch went.
unsigned steering_enter(struct task *task, const struct code *code);
void steering_leave(struct task *task, const struct code *code);
