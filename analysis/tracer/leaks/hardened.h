// Lets a hardened program run under DynamoRIO, which knows neither protection keys nor a gs base.
#pragma once

#include "../workload/task.h"

// In the order of `Share` in `leaks.rs`.
enum share { SHARE_ORDINARY, SHARE_KEYED, SHARE_MASK };

void hardened_start_thread(void *context);
// Returns false if the call is not to be made, and has been given a result instead.
bool hardened_before_call(const struct task *task, void *context, int number);

enum share hardened_share_at(uintptr_t address);

// Answers the call by which a runtime learns to leave out its self-test and its lockdown.
bool hardened_asks_for_tracer(const struct task *task, void *context, int number);
