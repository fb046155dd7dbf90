// Reads and writes masked memory for others: masked code, the C library, other code and the kernel.
#pragma once

#include "../runtime.h"
#include "layout.h"

#pragma GCC visibility push(hidden)

// stand_ins.c
void mask_helpers_link(void **links);
// Names each function that masked code is not to call, and what it calls instead: like a masked
// copy if `is_masked`, and otherwise as foreign code.
void mask_stand_ins_each(void (*add)(void *target, void *stand_in, bool is_masked));

// No signal handler may run while one of these has written half of a word.
static inline bool mask_is_in_helper(uintptr_t instruction) {
    // NOLINTNEXTLINE(bugprone-reserved-identifier): the linker's names for a section's ends.
    extern const char __start_mask_helpers[], __stop_mask_helpers[];
    return is_within(__start_mask_helpers, __stop_mask_helpers - __start_mask_helpers, instruction);
}

// strings.S. These take either kind of memory.
void *mask_memmove(void *to, const void *from, size_t size);
void *mask_memset(void *to, int byte, size_t size);
size_t mask_strlen(const char *text);
size_t mask_strnlen(const char *text, size_t most);

// locks.c
void mask_locks_start(void);
// From now on, there may be more threads than one.
void mask_share(void);
// Keeps other threads from up to a page of bytes. No helper and no signal handler may run meanwhile.
void mask_lock(uintptr_t alias, size_t size);
void mask_unlock(uintptr_t alias, size_t size);
// Blocks all but those that faults need, and returns the mask to restore.
unsigned long mask_block_signals(void);
void mask_restore_signals(unsigned long before);

#pragma GCC visibility pop
