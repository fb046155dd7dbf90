// Makes each block of the program record the addresses that it uses.
#pragma once

#include "flow.h"

#include <stddef.h>

enum { MOST_INSTRUCTIONS = 1 << 26 };

// Every block made so far, and every instruction by id.
extern struct block *instrument_blocks;
extern struct instruction *instrument_instructions;
extern uint32_t instrument_instruction_count;

void instrument_start(void);
struct slots *instrument_thread_slots(void);
void instrument_block(void *context, instrlist_t *code);

// A field of the running thread's slots, as an operand.
opnd_t instrument_slot(size_t offset);
#define SLOT(field) instrument_slot(offsetof(struct slots, field))

// The instrumentation calls these; `client.c` and `events.c` have them.
void on_buffer_full(void);
void on_hooked_entry(struct instruction *entry);
void on_watched_return(uintptr_t slot, uint64_t result);
void on_scattered_access(struct instruction *at);
