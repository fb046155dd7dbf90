// Acts on calls to the allocator and to the functions that a model names.
#pragma once

#include "thread.h"

void hooks_enter(struct thread *thread, const struct instruction *entry,
                 const dr_mcontext_t *state);
void hooks_return(struct thread *thread, uintptr_t slot, uint64_t result);
