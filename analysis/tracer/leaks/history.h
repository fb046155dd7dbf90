// The values that blocks have held, as keyed hashes in a table of fixed size.
#pragma once

#include "../store.h"

void history_start(void);

// Notes that the block at `address` now holds `value`. Returns whether it did before.
bool history_repeats(uintptr_t address, const void *value);

// How many values have had to make room. The reader may set it to 0.
extern uint64_t history_dropped;
