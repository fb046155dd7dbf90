// What the programs in this folder share. Each is run in a folder that holds a throw-away `key` and
// its complement `key.inverted`.
#pragma once

#include "../cases.h"
#include "../toy/toy.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef __cplusplus
extern "C" {
#endif

// Loaded before the case runs.
extern void *key;

// Asks the kernel, which honours protection keys, so nothing faults. Safe in a signal handler.
bool is_readable(const void *address);

// How many 8-byte pieces of the key lie in a range, or anywhere that the caller may read.
long pieces_in(const void *start, size_t size);
long readable_pieces(void);

// Whether the mapping that holds an address has a flag among its VmFlags.
bool has_flag(const void *address, const char *flag);

// Kilobytes of mappings that are not mere reservations.
long mapped_kilobytes(void);

void run_in_thread(void *(*function)(void *));
void wait_until_asleep(const volatile int *thread_id);

#ifdef __cplusplus
}
#endif
