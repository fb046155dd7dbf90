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

// helpers.S. The links from MASK_LINK_COPY on.
extern void *const mask_helper_links[], *const mask_helper_links_end[];

// Calls a helper from one of the tables on up to eight bytes, and returns what a load has read.
static inline uint64_t mask_access(unsigned link, uintptr_t alias, size_t size, uint64_t value) {
    void *helper =
        mask_helper_links[(link - MASK_LINK_COPY) / sizeof helper + __builtin_ctzl(size)];
    register uintptr_t address __asm__("r11") = alias;
    __asm__ volatile("vmovq %[value], %%xmm15\n"
                     "lea -128(%%rsp), %%rsp\n"
                     "call *%[helper]\n"
                     "vmovq %%xmm15, %[value]"
                     : [value] "+r"(value)
                     : [helper] "r"(helper), "r"(address)
                     : "r10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
    return value;
}

// runs.S. Gives an aligned word a new mask. The caller holds its lock.
void mask_refresh(uintptr_t alias);

// plain.c
// For up to 64 words, under their locks. Returns a bit for each word that had no mask.
uint64_t mask_fold(uintptr_t alias, size_t size);
// For whole words. Returns their real address.
void *mask_make_plain(uintptr_t alias, size_t size);

// foreign.c. Returns whether the fault was on masked memory, and so has been dealt with.
struct signal_frame;
bool mask_mend(struct signal_frame *frame, bool writes);
// step.c. For the end of every single step.
void mask_step_end(struct signal_frame *frame);

static inline bool mask_keys_open(uint32_t keys, enum domain domain) {
    return sealed.uses_permissions ? keys > domain : !(keys >> 2 * sealed.keys[domain] & 3);
}

// variables.c
// The alias for an address that stands for masked memory: an alias, or a moved variable. Or 0.
uintptr_t mask_alias_of(uintptr_t address);

// rights.c
enum domain mask_domain_of(uintptr_t address); // Of either share.
bool mask_is_open(enum domain domain);
// The alias of masked memory that this thread has open, or else NULL.
char *mask_open_alias(const void *address);

// locks.c
void mask_locks_start(void);
// From now on, there may be more threads than one.
void mask_share(void);
// Keeps other threads from up to a page of bytes. No helper and no signal handler may run
// meanwhile.
void mask_lock(uintptr_t alias, size_t size);
void mask_unlock(uintptr_t alias, size_t size);
// Blocks all but those that faults need, and returns the mask to restore.
unsigned long mask_block_signals(void);
void mask_restore_signals(unsigned long before);

#pragma GCC visibility pop
