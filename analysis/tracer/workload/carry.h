// The parts of compiled code that make tags of other tags, and the registers that it keeps.
#pragma once

#include "emit.h"
#include "task.h"

// The tags that compiled code moves pass through AX, and CX is free.
#define TASK BX
#define SECRET_BYTES R15
#define INDEX_TAGS R8
#define IMPLICIT_TAGS R9 // What flags and branches add to each byte.

#define IN_TASK(field) TASK, offsetof(struct task, field)

// Code that runs often, and its detours.
extern struct output *const hot, *const cold;

// Gives each byte of a register the tags of all, but for that of a copy.
void carry_mix(enum reg reg);
// As `tags_chosen` does, for a register that has been mixed.
void carry_choose(enum reg reg);
// Turns the tags of an index into those of the entry that it picks. `plain_index` is a memo's.
void carry_pick(enum reg memos, size_t plain_index);
// Fills IMPLICIT_TAGS, unless it returns false.
bool carry_implicit(uint32_t flags_read, bool is_steered);
// From AX, which has been mixed.
void carry_to_flags(uint32_t flags);
