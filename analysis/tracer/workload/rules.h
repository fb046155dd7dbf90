// Acts on calls to allocators, to the C library's output functions, and to the functions that an
// option or a model names.
#pragma once

#include "task.h"

void rules_enter(struct task *task, struct instruction *entry, const dr_mcontext_t *state);
void rules_return(struct task *task, uintptr_t slot, uint64_t result);
