// Part of `main.c`'s program: the hash.
#include "signer.h"

#include <string.h>

enum { RATE = 16, ROUNDS = 24, COLUMNS = 4 };

static uint32_t rotate(uint32_t word, int bits) {
    return word << bits | word >> (32 - bits);
}

static void swap(uint32_t *a, uint32_t *b) {
    uint32_t kept = *a;
    *a = *b;
    *b = kept;
}

static void permute(struct sponge *sponge) {
    uint32_t *top = sponge->words;
    uint32_t *middle = top + COLUMNS;
    uint32_t *bottom = middle + COLUMNS;
    for (uint32_t round = ROUNDS; round > 0; round--) {
        for (int i = 0; i < COLUMNS; i++) {
            uint32_t x = rotate(top[i], 24);
            uint32_t y = rotate(middle[i], 9);
            uint32_t z = bottom[i];
            bottom[i] = x ^ z << 1 ^ (y & z) << 2;
            middle[i] = y ^ x ^ (x | z) << 1;
            top[i] = z ^ y ^ (x & y) << 3;
        }
        if (round % 4 == 0) {
            swap(&top[0], &top[1]);
            swap(&top[2], &top[3]);
            top[0] ^= 0x9e377900 | round;
        } else if (round % 4 == 2) {
            swap(&top[0], &top[2]);
            swap(&top[1], &top[3]);
        }
    }
    sponge->position = 0;
}

void sponge_start(struct sponge *sponge, const char *purpose) {
    *sponge = (struct sponge){0};
    sponge_absorb(sponge, purpose, strlen(purpose));
}

void sponge_absorb(struct sponge *sponge, const void *bytes, size_t size) {
    uint8_t *state = (uint8_t *)sponge->words;
    for (size_t i = 0; i < size; i++) {
        state[sponge->position++] ^= ((const uint8_t *)bytes)[i];
        if (sponge->position == RATE)
            permute(sponge);
    }
    state[sponge->position] ^= 1;
    state[sizeof sponge->words - 1] ^= 1;
    permute(sponge);
}

void sponge_squeeze(struct sponge *sponge, uint8_t *bytes, size_t size) {
    for (size_t at = 0; at < size; at += RATE) {
        memcpy(bytes + at, sponge->words, size - at < RATE ? size - at : RATE);
        permute(sponge);
    }
}
