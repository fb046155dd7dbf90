// Built with: cc @compile_flags.txt mappings.c
// Keeps the key file that it is given in a mapping, which it then changes in every way. After each
// step it prints a sum of the key, and the permissions of the place that it changed.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, KEY_SIZE = 32, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };

#define APART __attribute__((noipa))

static void require(int condition) {
    if (!condition)
        exit(99);
}

static APART void print_sum(const unsigned char *key) {
    unsigned total = 0;
    for (int i = 0; i < KEY_SIZE; i++)
        total = total * 31 + key[i];
    printf("%u ", total);
}

static APART void load(unsigned char *key, const char *path) {
    require(read(open(path, O_RDONLY), key, KEY_SIZE) == KEY_SIZE);
}

static APART void show(const char *step, unsigned long place) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[4352];
    while (fgets(line, sizeof line, maps)) {
        char *rest;
        unsigned long start = strtoul(line, &rest, 16);
        if (start <= place && place < strtoul(rest + 1, &rest, 16))
            printf("%s %.2s\n", step, rest + 1);
    }
    fclose(maps);
}

static APART void *map_ordinary(void *place, int flags) {
    void *start = mmap(place, PAGE, PROT_READ | PROT_WRITE, PRIVATE | flags, -1, 0);
    require(start == place);
    return start;
}

int main(int count, char **words) {
    require(count == 2);
    unsigned char *key = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, PRIVATE, -1, 0);
    load(key, words[1]);
    print_sum(key);
    show("loaded", (unsigned long)key);
    key = mremap(key, PAGE, 64UL * PAGE, MREMAP_MAYMOVE);
    require(key != MAP_FAILED);
    print_sum(key);
    show("grown", (unsigned long)key + 63UL * PAGE);
    require(mprotect(key, PAGE, PROT_READ) == 0);
    print_sum(key);
    show("read-only", (unsigned long)key);
    require(munmap(key + PAGE, PAGE) == 0);
    map_ordinary(key + PAGE, MAP_FIXED_NOREPLACE);
    print_sum(key);
    show("reused", (unsigned long)key + PAGE);
    map_ordinary(key + 3UL * PAGE, MAP_FIXED);
    print_sum(key);
    show("replaced", (unsigned long)key + 3UL * PAGE);
    print_sum(key);
    show("between", (unsigned long)key + 2UL * PAGE);
    return 0;
}
