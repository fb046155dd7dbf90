// What the files of the host program share.
#pragma once

#include "../require.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { PAGE = 4096 };

// inspect.c
struct segment {
    uintptr_t bias;
    uint8_t *start, *end;
};
// The code of the first loaded file that has `name` in its path.
struct segment code_of(const char *name);
bool is_wrpkru(const uint8_t *at);
long sequences_in(struct segment code);
// Counts the lines of /proc/self/maps that hold `text`.
long mappings_with(const char *text);
long runtime_count(void);

// obstacles.c
// Returns false if there is none of that name.
bool set_up_obstacle(const char *name);

// vectors.c, a library
double weigh(double a, double b, double c, double d, double e, double f, double g, double h);
typedef double wide __attribute__((vector_size(32)));
__attribute__((target("avx"))) double weigh_wide(long a, long b, long c, long d, wide first,
                                                 wide second);
