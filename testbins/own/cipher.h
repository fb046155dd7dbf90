// A toy keyed hash with a key schedule, standing for cipher code inside a program. The tests
// compute the same values. Its functions are left to the compiler to inline or not.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { KEY_SIZE = 32, SCHEDULE_SIZE = 64 };

struct cipher {
    unsigned char key[KEY_SIZE];
    unsigned char schedule[SCHEDULE_SIZE];
};

static inline void expand(struct cipher *cipher) {
    unsigned state = 1;
    for (int i = 0; i < SCHEDULE_SIZE; i++) {
        state = state * 33 + cipher->key[i % KEY_SIZE];
        cipher->schedule[i] = (unsigned char)(state ^ state >> 8);
    }
}

static inline uint32_t mac(const struct cipher *cipher, const char *text) {
    uint32_t hash = 2166136261U;
    for (size_t i = 0; i < SCHEDULE_SIZE; i++)
        hash = (hash ^ cipher->schedule[i]) * 16777619U;
    for (size_t i = 0; text[i]; i++)
        hash = (hash ^ (unsigned char)text[i]) * 16777619U;
    return hash;
}
