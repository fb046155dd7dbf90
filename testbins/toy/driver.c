// Built with: cc @compile_flags.txt driver.c libtoy.so
// The workload that `toy.toml` names. It leaves most of the library untraced, as real drivers do.
#include "toy.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

static void do_nothing(void) {
}

static void look_at(const void *copy) {
    (void)*(const volatile char *)copy;
}

int main(int count, char **words) {
    if (count == 2 && !strcmp(words[1], "prepare")) {
        mkdir("secret", 0700);
        FILE *file = fopen("secret/key", "w");
        return !file || fputs("a throw-away key of 32 bytes ...", file) < 0 || fclose(file);
    }
    void *key = toy_load("secret/key");
    char *text = toy_describe(16);
    printf("%s %lu\n", text, toy_sign(key, 4));
    toy_remember(key);
    toy_lend(key, look_at);
    toy_sign_around(key, NULL);
    toy_keep_for_thread(key);
    toy_free(toy_expand(key, 64));
    toy_free(toy_load_aligned(key, 64));
    toy_free(toy_load_stream("secret/key", do_nothing));
    toy_free(text);
    toy_free(key);
    return 0;
}
