// The shadow call stack. Activations are matched by the stack pointer, so longjmp and exceptions,
// which skip returns, cannot put it out of step.
#pragma once

#include "task.h"

enum { TOUCH_DEPTH = 6, CHAIN_DEPTH = 12 };

// A context is a list of at most TOUCH_DEPTH own instructions, innermost first. 0 is the empty one.
uint32_t context_push(struct instruction *at, uint32_t context);
// Returns how many places there are.
unsigned context_places(uint32_t context, uint64_t places[TOUCH_DEPTH]);

// Who is to blame for an access that the running block makes at `at`.
static inline uint32_t stack_touch(const struct task *task, struct instruction *at) {
    return task->visit && task->visit->is_own ? context_push(at, task->top->context)
                                              : task->top->context;
}

void stack_start(struct task *task, uintptr_t stack_pointer);
// `call` is NULL for a signal.
struct activation *stack_push(struct task *task, struct instruction *call, bool is_own,
                              uintptr_t slot, uint32_t context);
void stack_pop(struct task *task);
// Control has come to `first` with the stack pointer at or above the newest return address: by a
// call, a return, a tail jump, or within a function that has no frame.
void stack_cross(struct task *task, struct instruction *first, bool may_be_own);
// Brings up to date what the task caches of its newest activation.
void stack_settle(struct task *task);

// The activation whose frame holds an address, with that frame's bounds, or NULL.
struct activation *stack_find(struct task *task, uintptr_t address, uintptr_t *low,
                              uintptr_t *high);
// The running code touched a frame above its own.
void stack_note_reach(struct task *task, struct activation *frame);

// Return addresses outside the C library. Returns how many there are.
unsigned stack_chain(const struct task *task, uint64_t chain[CHAIN_DEPTH]);
bool stack_called_by_system(const struct task *task);

// Sends the counts, and starts them again.
void stack_send_costs(void);
void stack_forget_costs(void);
