// Keeps the tracer alive in a program that confines itself or runs itself again.
#pragma once

#include "task.h"

void survive_start(void);
void survive_keep_environment(const char *const *variables);

// Returns false if the call is not to be made, and has been given a result instead.
bool survive_before(struct task *task, void *context, int number);
void survive_after(const struct task *task, void *context, int number);
