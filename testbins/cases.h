// For a program that is run as `PROGRAM CASE`, and prints facts as `name=value` lines.
#pragma once

#include "require.h"

#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

struct test_case {
    const char *name;
    void (*run)(void);
};

// Each program defines this, ending in an empty entry.
extern const struct test_case cases[];

// The file that has `main` defines this.
void fact(const char *name, long value);

static inline const struct test_case *case_named(const char *name) {
    const struct test_case *chosen = cases;
    while (chosen->name && strcmp(chosen->name, name) != 0)
        chosen++;
    REQUIRE(chosen->name);
    return chosen;
}

#ifdef __cplusplus
}
#endif
