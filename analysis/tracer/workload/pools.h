// Allocators of the program's own, which hand out pieces of an arena. A first run finds functions
// that look like one, and a second treats them so and checks that they are.
#pragma once

#include "layout.h"

// The newest activation returns, and has stored something outside the stack.
void pools_watch_result(struct task *task, uintptr_t result);

// A function that is taken for an allocator returns.
void pools_handed_out(struct task *task, const struct hook *hook, uintptr_t start, size_t size);
void pools_check_access(const struct task *task, struct object *piece, uintptr_t start,
                        uintptr_t end, bool stores);
// A secret is stored at `start`, which must not continue one in a piece.
void pools_check_overrun(const struct spot *spot, uintptr_t start);
