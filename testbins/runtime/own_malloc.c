// Built with: cc @compile_flags.txt own_malloc.c probe.c libtoy.so
// The library's ordinary objects still come from, and return to, the program's own allocator.
#include "probe.h"

#include <string.h>

static _Alignas(16) char arena[1 << 20];
static size_t used;
static volatile long frees;

static bool is_own(const void *object) {
    return (uintptr_t)object - (uintptr_t)arena < sizeof arena;
}

void *malloc(size_t size) {
    char *object = arena + used;
    used += (size + 16) / 16 * 16;
    REQUIRE(used < sizeof arena / 2);
    return object;
}

void *calloc(size_t count, size_t size) {
    return realloc(NULL, count * size);
}

void *realloc(void *object, size_t size) {
    void *moved = malloc(size);
    return object ? memmove(moved, object, size) : moved;
}

void free(void *object) {
    REQUIRE(!object || is_own(object));
    frees++;
}

static void allocate(void) {
    char *text = toy_resize(toy_describe(16), 4096);
    fact("own", is_own(text) && !strcmp(text, "toy"));
    long before = frees;
    toy_free(text);
    fact("freed", frees - before);
    fact("readable", is_readable(key));
    toy_free(key);
}

const struct test_case cases[] = {{"allocate", allocate}, {0}};
