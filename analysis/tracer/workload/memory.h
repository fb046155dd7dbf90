// What happens when memory is touched, gains or loses tags, or is sent out.
#pragma once

#include "layout.h"

// Compiled code calls these four.

// An access left the range in its memo. Returns where its tags lie.
uint8_t *memory_missed(struct task *task, const struct access *access, uintptr_t address,
                       struct memo *memo);
// A store of at most 8 bytes changes their tags.
void memory_retag(struct task *task, const struct access *access, uintptr_t address, size_t size,
                  uint64_t tags);
// A store leaves tagged bytes with the tags that they had.
void memory_rewritten(struct task *task, const struct access *access, uintptr_t address,
                      struct memo *memo);
void memory_found_worker(struct task *task, const struct access *access, struct memo *memo);

void memory_touch(struct task *task, struct instruction *at, uintptr_t address, size_t size,
                  bool stores);
// A range is overwritten from outside the program's code, or turns out to be a secret.
void memory_fill(struct task *task, uintptr_t address, size_t size, uint8_t tags);
void memory_declassify(struct task *task, uintptr_t address, size_t size);
// Declassifies a range that goes to a descriptor, and reports it if it was tagged.
void memory_send(struct task *task, uint32_t touch, uintptr_t address, size_t size, int file);
