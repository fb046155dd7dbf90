// Built with: cc @compile_flags.txt own_secret.c driver.c
// Own code that writes LENGTH bytes, made from the key in `traced`, into an object of 32.
#include "driver.h"

#include <fcntl.h>
#include <unistd.h>

enum { SIZE = 32 };

static __attribute__((noipa)) void expand(char *to, const char *key, long length) {
    for (long i = 0; i < length; i++)
        to[i] = (char)(key[i % SIZE] ^ 0x36);
}

static void derive(void) {
    char *key = malloc(SIZE), *pad = malloc(SIZE);
    REQUIRE(read(open("traced", O_RDONLY), key, SIZE) == SIZE);
    fact("object", (long)pad);
    expand(pad, key, setting("LENGTH"));
    free(key);
    free(pad);
}

const struct test_case cases[] = {{"derive", derive}, {0}};
