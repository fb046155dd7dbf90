// Built from this file alone. `ladder KEYFILE stack|heap|global` has the shape of a Montgomery
// ladder, in constant time: for each bit of the key it stores the bit, swaps two points if it is
// set, and mixes them. It prints a dot and waits for a byte before and after each swap.
//
// Stock, the repeats among the 16-byte blocks of the bit, and of the points, each tell the key.
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SEPARATE __attribute__((noinline))

enum { KEY_SIZE = 4, LIMBS = 4 };

struct points {
    _Alignas(16) uint64_t a[LIMBS];
    uint64_t b[LIMBS];
};

struct choice {
    _Alignas(16) volatile unsigned char bit;
};

static unsigned char global_key[KEY_SIZE];
static struct points global_points;
static struct choice global_choice;

static SEPARATE void wait_for_observer(void) {
    char byte = '.';
    if (write(STDOUT_FILENO, &byte, 1) != 1 || read(STDIN_FILENO, &byte, 1) < 0)
        exit(1);
}

static SEPARATE void swap(struct points *points, const struct choice *choice) {
    uint64_t all = -(uint64_t)choice->bit;
    for (int limb = 0; limb < LIMBS; limb++) {
        uint64_t difference = (points->a[limb] ^ points->b[limb]) & all;
        points->a[limb] ^= difference;
        points->b[limb] ^= difference;
    }
}

static SEPARATE void mix(struct points *points) {
    for (int limb = 0; limb < LIMBS; limb++) {
        points->b[limb] += points->a[(limb + 1) % LIMBS] >> 7;
        points->a[limb] = points->a[limb] * 0x9e3779b97f4a7c15 + limb + 1;
    }
}

static SEPARATE uint64_t climb(int file, unsigned char *key, struct points *points,
                               struct choice *choice) {
    if (!key || !points || !choice || read(file, key, KEY_SIZE) != KEY_SIZE)
        exit(1);
    mix(points);
    mix(points);
    for (int step = 0; step < 8 * KEY_SIZE; step++) {
        wait_for_observer();
        choice->bit = key[step / 8] >> step % 8 & 1;
        swap(points, choice);
        wait_for_observer();
        mix(points);
    }
    return points->a[0] ^ points->b[0];
}

static SEPARATE uint64_t on_the_stack(int file) {
    unsigned char key[KEY_SIZE];
    struct points points = {0};
    struct choice choice;
    memset(&choice, 0, sizeof choice);
    return climb(file, key, &points, &choice);
}

static SEPARATE uint64_t on_the_heap(int file) {
    unsigned char *key = malloc(KEY_SIZE);
    struct points *points = calloc(1, sizeof *points);
    struct choice *choice = calloc(1, sizeof *choice);
    uint64_t result = climb(file, key, points, choice);
    free(choice);
    free(points);
    free(key);
    return result;
}

int main(int count, char **words) {
    int file = count == 3 ? open(words[1], O_RDONLY) : -1;
    if (file < 0)
        return 1;
    uint64_t result = !strcmp(words[2], "stack") ? on_the_stack(file)
                      : !strcmp(words[2], "heap")
                          ? on_the_heap(file)
                          : climb(file, global_key, &global_points, &global_choice);
    return write(STDOUT_FILENO, &result, sizeof result) != sizeof result;
}
