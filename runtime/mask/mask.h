// What the rest of the runtime needs to host masked code. Without MASKED it all compiles to
// nothing.
#pragma once

#include "access.h"

#include <string.h>

#pragma GCC visibility push(hidden)

#ifdef MASKED
enum { IS_MASKED = 1 };
#else
enum { IS_MASKED = 0 };
#endif

static inline bool is_alias(const void *pointer) {
    return IS_MASKED && (intptr_t)pointer < 0;
}

static inline void *real_of(const void *pointer) {
    return (void *)((uintptr_t)pointer + (is_alias(pointer) ? MASK_BASE : 0));
}

static inline void *alias_of(const void *real) {
    return (void *)((uintptr_t)real - (IS_MASKED && real ? MASK_BASE : 0));
}

// Only for a frame of this thread, which no other writes.
static inline uintptr_t masked_word(const uintptr_t *real) {
    return *real ^ real[MASK_DISTANCE / sizeof *real];
}

// planes.c. Data shares lie in the even stripes of the address space, and mask shares in the odd.
#define STRIPE ((size_t)1 << 30)

char *planes_reserve(size_t size);
extern size_t planes_size; // What the masks have added to all reservations.
// The data share, for an address of either share.
void *planes_data_share(void *address);

static inline bool shares_fit(const void *start, size_t size) {
    return !IS_MASKED || (uintptr_t)start % (2 * STRIPE) + size + PAGE <= STRIPE;
}

// Like those of `pages.c`, for both shares. The mask shares reach into the mirror of the next page,
// so that must be a guard.
static inline bool shares_protect(enum domain domain, char *start, size_t size) {
    return pages_protect(domain, start, size) &&
           (!IS_MASKED || pages_protect(domain, start + STRIPE, size + PAGE));
}

static inline void shares_lock(char *start, size_t size) {
    pages_lock(start, size);
    if (IS_MASKED)
        pages_lock(start + STRIPE, size + PAGE);
}

static inline void masks_release(char *start, size_t size) {
    if (IS_MASKED)
        pages_release(start + STRIPE, size + PAGE);
}

// files.c
void mask_start(void);
// Connects the masked files that are new.
void mask_link_files(void);
// Catches up with a second thread, or with a fork.
void mask_catch_up(void);

// generators.c. Gives this thread its gs base and its generator, unless it has them.
void mask_thread_ready(void);

// A handler gets a generator of its own, so it neither repeats nor disturbs the interrupted one.
struct mask_suspension {
    unsigned forks;
    char generator[MASK_THREAD_END - MASK_PAD_16];
};

void mask_suspend(struct mask_suspension *suspension);
void mask_resume(const struct mask_suspension *suspension);

// Like `memcpy` and `memset`, for either kind of memory.
static inline void *copy_bytes(void *to, const void *from, size_t size) {
    if (!is_alias(to) && !is_alias(from))
        return memcpy(to, from, size);
    mask_thread_ready();
    return mask_memmove(to, from, size);
}

static inline void clear_bytes(void *start, size_t size) {
    is_alias(start) ? mask_memset(start, 0, size) : memset(start, 0, size);
}

// variables.c
// Where a variable's byte was before it moved. Any other address stays as it is.
uintptr_t mask_variable_home(uintptr_t alias);

// origins.c
uintptr_t mask_origin_of(uintptr_t address);
bool mask_is_half_done(uintptr_t instruction);

uintptr_t checked_origin_of(uintptr_t address); // In `keyed/origins.c`.

// The original of an address in masked or checked code. Any other address stays as it is.
static inline uintptr_t origin_of(uintptr_t address) {
#ifdef KEYED
    return checked_origin_of(address);
#else
    return IS_MASKED ? mask_origin_of(address) : address;
#endif
}

// calls.S and entries.S: where foreign code returns to masked code, and where masked code that was
// called at its own level returns.
extern const char foreign_return[], same_level_return[];

#pragma GCC visibility pop
