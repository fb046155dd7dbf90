// Built with: cc @compile_flags.txt domain.c ../runtime/probe.c libtoy.so
// Makes the toy library misuse protected objects, to which its domain gives it every right.
#include "../runtime/probe.h"

#include <sys/wait.h>
#include <unistd.h>

static void sign_with(const char *object, long offset) {
    fact("object", (long)object);
    fact("readable", is_readable(object));
    fact("signature", (long)toy_sign(object + offset, 1));
}

static char *between_others(size_t size) {
    toy_expand(key, size);
    char *object = toy_expand(key, size);
    toy_expand(key, size);
    return object;
}

static void inside(void) {
    sign_with(between_others(TOY_KEY_SIZE), 0);
}

static void past_the_end(void) {
    sign_with(between_others(TOY_KEY_SIZE), TOY_KEY_SIZE / 2);
}

static void before_the_start(void) {
    sign_with(between_others(TOY_KEY_SIZE), -TOY_KEY_SIZE / 2);
}

static void after_free(void) {
    char *object = between_others(TOY_KEY_SIZE);
    toy_free(object);
    sign_with(object, 0);
}

// Freeing wipes the child's key, and must leave the parent's.
static void forks(void) {
    uint64_t signature = toy_sign(key, 1);
    pid_t child = fork();
    if (!child) {
        fact("child", toy_sign(key, 1) == signature);
        fact("readable-in-child", is_readable(key));
        toy_free(key);
        _exit(0);
    }
    REQUIRE(waitpid(child, NULL, 0) == child);
    fact("parent", toy_sign(key, 1) == signature);
}

// The key is bits 36 to 43 of an address.
static void aliases(void) {
    long readable = 0;
    for (uintptr_t alias = 0; alias < 256; alias++) {
        char *address = (char *)(((uintptr_t)key & ~(0xffUL << 36)) | alias << 36);
        readable += is_readable(address) && pieces_in(address, 8);
    }
    fact("readable", readable);
}

const struct test_case cases[] = {
    {"inside", inside},
    {"past-the-end", past_the_end},
    {"before-the-start", before_the_start},
    {"after-free", after_free},
    {"forks", forks},
    {"aliases", aliases},
    {0},
};
