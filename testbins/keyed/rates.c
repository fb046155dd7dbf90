// Built with: cc @compile_flags.txt rates.c driver.c
// Counts how many of TRIALS bugs are caught, where that depends on two keys being different.
#include "driver.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIZE = 48, MARK = 0x5a };

static char *objects[64];
static long caught, missed;

// The parent has set the scene, so that each trial has other keys. A child makes the access,
// and borrows the heap, because copying it would take most of the time.
static void try_reading(const volatile char *address) {
    pid_t child = vfork(); // NOLINT(clang-analyzer-security.insecureAPI.vfork)
    if (!child)
        _exit(*address); // NOLINT(clang-analyzer-unix.Vfork): it changes nothing.
    int status;
    REQUIRE(waitpid(child, &status, 0) == child);
    caught += WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
    missed += WIFEXITED(status) && WEXITSTATUS(status) == MARK;
}

static void repeat(void (*trial)(long number)) {
    for (size_t i = 0; i < COUNT(objects); i++)
        objects[i] = filled(SIZE, 0);
    for (long number = setting("TRIALS"); number > 0; number--)
        trial(number);
    fact("caught", caught);
    fact("missed", missed);
}

static char *renewed(size_t index) {
    char **object = &objects[index % COUNT(objects)];
    free(*object);
    return *object = filled(SIZE, 0);
}

// An index that is far too large leads from one object to another, and leaves the key as it was.
static void reach_far(long number) {
    char *source = renewed(number), *victim = renewed(number + 2 + number % 59);
    *victim = MARK;
    try_reading(source + (place_of(victim) - place_of(source)));
    *victim = 0;
}

static void use_after(long reallocations, long number) {
    char **object = &objects[number % COUNT(objects)];
    const char *stale = hidden(*object);
    while (reallocations--) {
        free(*object);
        *object = allocate_at(place_of(stale), SIZE);
    }
    **object = MARK;
    try_reading(stale);
}

static void use_after_one(long number) {
    use_after(1, number);
}

static void use_after_several(long number) {
    use_after(2 + number % 7, number);
}

static void distant(void) {
    repeat(reach_far);
}

static void reallocated_once(void) {
    repeat(use_after_one);
}

static void reallocated_often(void) {
    repeat(use_after_several);
}

const struct test_case cases[] = {
    {"distant", distant},
    {"reallocated-once", reallocated_once},
    {"reallocated-often", reallocated_often},
    {0},
};
