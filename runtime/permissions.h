// The domains without protection keys: their pages have no permissions unless some thread is
// inside.
//
// The states in `sealed` are then the levels themselves, and `thread.held` stands for PKRU.
#pragma once

#include "runtime.h"

#pragma GCC visibility push(hidden)

// Only the builds with `fallback/` have these.
int follow_mprotect(void *start, size_t size, int protection) __attribute__((weak));
extern void (*const level_setters[])(void) __attribute__((weak));

static inline bool permissions_may_serve(void) {
    return level_setters;
}

// permissions.c
void permissions_start(void);
// Makes this thread hold the domains of a level. It leaves errno and the vector registers alone.
void permissions_hold(unsigned level);
// Adds or removes a holder that is no thread.
void permissions_pin(unsigned level, int change);
bool permissions_protect(enum domain domain, void *start, size_t size, int protection);
// For pages that are about to be unmapped or replaced. With keys, it does nothing.
void permissions_forget(void *start, size_t size);
// DOMAINS if the address is in neither.
enum domain permissions_domain_at(const void *address);

// The lock also blocks signals, and gives the mask to put back.
unsigned long permissions_lock(void);
void permissions_unlock(unsigned long signals);

struct range {
    uintptr_t start;
    uintptr_t end;  // 0 in a free entry.
    int protection; // While the domain is open.
    enum domain domain;
};

// The rest needs the lock. This records a range, and gives it the permissions of the moment.
bool permissions_add(struct range range);

// ranges.c
extern struct range *ranges;
extern size_t range_count;
void ranges_start(void);
void ranges_add(struct range range);
void ranges_remove(uintptr_t start, uintptr_t end);
// The lowest recorded piece between the addresses. Its end is 0 if there is none.
struct range ranges_first(uintptr_t start, uintptr_t end);

static inline uintptr_t pages_end(const void *start, size_t size) {
    return ((uintptr_t)start + size + PAGE - 1) / PAGE * PAGE;
}

#pragma GCC visibility pop
