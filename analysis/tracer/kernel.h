// What the kernel does to memory and registers: system calls and signal frames.
#pragma once

#include "thread.h"

// Tagged bytes that reached an output call. Any at all point to a missing rule in the model.
extern uint64_t kernel_tagged_output;

void kernel_before_call(struct thread *thread, void *context);
void kernel_after_call(struct thread *thread, void *context, int number);
void kernel_transfer(struct thread *thread, const dr_kernel_xfer_info_t *transfer);
