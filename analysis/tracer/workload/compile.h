// Turns a block's flows into machine code that moves the tags.
#pragma once

#include "task.h"

// For the first `count` of them. Sets `memo_count`.
// A secret branch steers the first `steered_count` of them.
replayer *compile_flows(struct code *code, unsigned count, unsigned steered_count);
