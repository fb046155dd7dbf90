// What the programs in this folder share. Each takes its settings from the environment.
#pragma once

#include "../cases.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef __cplusplus
extern "C" {
#endif

#define COUNT(array) (sizeof(array) / sizeof *(array))

#define KEY_BITS ((uintptr_t)0xff << 36)
enum { GRANULE = 16, LARGE = 256 << 10 };

long setting(const char *name);

// The same pointer, about which the compiler then knows nothing.
void *hidden(void *pointer);

char *filled(size_t size, int byte);
bool holds_only(const void *object, size_t size, int byte);

// An address without its key.
uintptr_t place_of(const void *pointer);

// Allocates until an object lies where a freed one did.
char *allocate_at(uintptr_t place, size_t size);

// Reads one byte too many from a new object.
void overflow(void);

#ifdef __cplusplus
}
#endif
