// What sandboxed code touches of the program's memory, and by which pointers it got there.
#pragma once

#include "layout.h"

// Control has come to the start of a function, from the block that is still the task's newest.
void loans_cross(struct task *task, const struct instruction *first);
// `taken` has a bit for each argument that the exported function may read.
void loans_enter(struct task *task, struct instruction *entry, const uint64_t *arguments,
                 unsigned taken);
// Narrows the spot to where a further touch would tell nothing new.
void loans_touch(struct task *task, struct spot *spot, uintptr_t start, uintptr_t end);
