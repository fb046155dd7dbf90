// Built with: cc @compile_flags.txt -rdynamic bugs.c driver.c ways.c
// Planted bugs on an object of SIZE bytes, all of which the C library's allocator misses.
// WAY names the function of ways.c that makes the access.
#include "driver.h"

#include <dlfcn.h>
#include <malloc.h>
#include <string.h>

static size_t size;

// A string that fills the object, which has others on both sides.
static char *subject(void) {
    size = setting("SIZE");
    // The C library would unmap a large object, and so notice a use after free.
    mallopt(M_MMAP_THRESHOLD, 16 * LARGE);
    filled(size, 'n');
    char *object = filled(size, 'a');
    filled(size, 'n');
    object[size - 1] = 0;
    fact("object", (long)object);
    return object;
}

static void touch(char *at, size_t length) {
    const char *name = getenv("WAY");
    void (*way)(char *, size_t) = name ? dlsym(RTLD_DEFAULT, name) : NULL;
    REQUIRE(way);
    way(at, length);
    fact("survived", 1);
}

static void inside(void) {
    char *object = subject();
    touch(object, size);
}

static void past_the_end(void) {
    char *object = subject();
    object[size - 1] = 'a';
    touch(object, (size + GRANULE - 1) / GRANULE * GRANULE + 1);
}

static void before_the_start(void) {
    char *object = subject();
    touch(object - 1, size);
}

static void after_free(void) {
    char *object = subject();
    free(hidden(object));
    touch(object, size);
}

static void after_moving(void) {
    char *object = subject();
    REQUIRE(hidden(realloc(hidden(object), 8 * size)) != object);
    touch(object, size);
}

static void after_shrinking(void) {
    char *object = realloc(filled(2 * setting("SIZE"), 'a'), setting("SIZE"));
    fact("object", (long)object);
    touch(object, setting("SIZE") + 1);
}

static __attribute__((noipa)) void release(void *object) {
    free(object);
    fact("survived", 1);
}

// The C library notices only if the object is in its cache, which takes seven, or was freed last.
static void free_twice(void) {
    char *object = subject();
    char *others[8];
    for (size_t i = 0; i < COUNT(others); i++)
        others[i] = filled(size, 0);
    for (size_t i = 1; i < COUNT(others); i++)
        free(others[i]);
    free(hidden(object));
    free(others[0]);
    release(object);
}

static void free_the_successor(void) {
    char *object = subject();
    free(hidden(object));
    filled(size, 0);
    release(object);
}

static __attribute__((noipa)) void resize(void *object) {
    REQUIRE(hidden(realloc(object, size)));
    fact("survived", 1);
}

static void resize_freed(void) {
    char *object = subject();
    free(hidden(object));
    filled(size, 0);
    resize(object);
}

// The C library takes any address that follows a plausible size.
static void free_within(void *memory) {
    size_t *words = hidden(memory);
    words[1] = 0x21;
    release(words + 2);
}

static void free_the_middle(void) {
    free_within(subject());
}

static void free_a_global(void) {
    static _Alignas(GRANULE) size_t global[8];
    free_within(global);
}

static void free_a_local(void) {
    _Alignas(GRANULE) size_t local[8];
    free_within(local);
}

const struct test_case cases[] = {
    {"inside", inside},
    {"past-the-end", past_the_end},
    {"before-the-start", before_the_start},
    {"after-free", after_free},
    {"after-moving", after_moving},
    {"after-shrinking", after_shrinking},
    {"free-twice", free_twice},
    {"free-the-successor", free_the_successor},
    {"resize-freed", resize_freed},
    {"free-the-middle", free_the_middle},
    {"free-a-global", free_a_global},
    {"free-a-local", free_a_local},
    {0},
};
