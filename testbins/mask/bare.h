// Masked memory with none of the runtime but its helpers, and a plain model of it.
#pragma once

#include "../../runtime/mask/access.h"

enum { AREA = 4 * PAGE };

extern uint8_t *shares; // The data share. An inaccessible page lies on each side.
extern uint8_t *masked; // Its alias.
extern void *links[PAGE / sizeof(void *)];

void bare_start(unsigned generator);
void bare_start_thread(void);
uint64_t draw(void);

// What a helper is given, and what it leaves.
struct machine {
    uint64_t rax, rcx, rdx, rsi, rdi, r8, r9, r11;
    uint8_t vector[32];
};

// `link` is one of the MASK_LINK numbers. For a table, `size` chooses the entry.
void call_helper(unsigned link, size_t size, struct machine *machine);

#define REQUIRE(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
_Noreturn void fail(int line, const char *condition);
