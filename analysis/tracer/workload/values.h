// Finds secrets by their value. A password reaches a server through other processes, TLS and
// base64, and so without a tag.
#pragma once

#include "settings.h"
#include "task.h"

enum { SHORTEST_VALUE = 8, LONGEST_VALUE = 128 };

void values_start(void);
// Leaves out what is too short, too long or too regular to be told from other data.
void values_add(const uint8_t *bytes, size_t size, struct source *source);

void values_line_stored(struct task *task, const struct access *access, uint64_t line);
void values_range_stored(uintptr_t start, uintptr_t end);
// At the end of a batch, when memory and tags agree.
void values_search_stored(struct task *task);
void values_search(struct task *task, uintptr_t start, uintptr_t end);
void values_mappings_changed(void);

// The kernel filled this range.
void values_note_input(uintptr_t start, size_t size);
// A function was given this secret, which bore no tag. If it seems to have come from outside,
// its copies in this process are looked for, and harden is told, so that a second run can follow it
// from where it enters.
void values_offer(struct task *task, uintptr_t start, size_t size);
