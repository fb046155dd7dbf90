// The memory that a process has without asking: its files, its arguments, its environment and its
// threads' variables.
#pragma once

#include "task.h"

void process_image_loaded(struct task *task, const module_data_t *module);
void process_image_unloaded(const module_data_t *module);
// To be tried again while `settings.shares` lists any.
void process_find_masked_variables(void);

void process_start_thread(struct task *task, uintptr_t stack_pointer);
// To be tried again until `knows_thread_locals` is set, since the C library takes a while.
void process_find_thread_locals(struct task *task);
void process_forget_thread_locals(struct task *task);
void process_end_thread(struct task *task);
