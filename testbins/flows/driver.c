// Built with: cc @compile_flags.txt driver.c libflows.so
// Calls the functions of the library that $CALLS names, after loading a throw-away key.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

void load_key(void);
char *hand_out(void);

int main(int count, char **words) {
    if (count == 2 && !strcmp(words[1], "prepare")) {
        mkdir("secret", 0700);
        FILE *file = fopen("secret/key", "w");
        return !file || fputs("QzKvXwJqZkVxWjqzkvxwjQZKVXWJzqvk", file) < 0 || fclose(file);
    }
    load_key();
    char *rest = getenv("CALLS");
    for (char *name; (name = strsep(&rest, " "));)
        ((void (*)(void))dlsym(RTLD_DEFAULT, name))();
    return *hand_out();
}
