// Built with: cc @compile_flags.txt globals.c
// Keeps keys in globals, whose addresses it makes both in code that handles the keys and in code
// that does not. Takes the key's file. Stock and hardened must print the same, but for the last
// line, which counts the variables that were masked. Built with -DMODULE, it is a module whose
// `run` does the same; with -DHOST, a program that opens the module named after the key's file.
#include "cipher.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define SEPARATE __attribute__((noinline))

#ifdef HOST
int main(int count, char **arguments) {
    void *module = count == 3 ? dlopen(arguments[2], RTLD_NOW) : NULL;
    int (*run)(const char *) = module ? dlsym(module, "run") : NULL;
    return run ? run(arguments[1]) : 2;
}
#else
static struct cipher small;
static struct cipher large[256];
static struct preset {
    char label[16];
    struct preset *self;
    struct cipher *other;
    struct cipher cipher;
} preset = {.label = "preset", .self = &preset, .other = &small};
static struct cipher *const table[] = {&small, &large[255], &preset.cipher};

static SEPARATE struct cipher *choose(unsigned index) {
    return index == 0 ? &small : index == 1 ? large + 255 : &preset.cipher;
}

static SEPARATE int load(struct cipher *cipher, const char *path) {
    int file = open(path, O_RDONLY);
    ssize_t size = read(file, cipher->key, KEY_SIZE);
    close(file);
    expand(cipher);
    return size == KEY_SIZE;
}

static SEPARATE uint32_t use_all(const struct cipher *given) {
    for (struct cipher *next = large; next != large + 255; next++)
        *next = small;
    preset.cipher.key[3] ^= small.key[5];
    uint32_t same = (given == &small) + (preset.other == given) + (preset.self == &preset);
    return same + mac(&large[100], preset.self->label) + mac(&preset.cipher, "text");
}

int run(const char *path) {
    int masked = 0;
    for (volatile unsigned i = 0; i < 3; i++) {
        struct cipher *cipher = choose(i);
        if (!load(cipher, path))
            return 2;
        printf("%d %08x\n", cipher == table[i], mac(table[i], "text"));
        masked += (intptr_t)cipher < 0;
    }
    printf("%08x\n%d\n", use_all(choose(0)), masked);
    return 0;
}

#ifndef MODULE
int main(int count, char **arguments) {
    return count == 2 ? run(arguments[1]) : 2;
}
#endif
#endif
