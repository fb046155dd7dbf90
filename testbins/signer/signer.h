// Schnorr signatures on edwards25519, hashed with a sponge over the Gimli permutation. It stands
// for the small libraries that are compiled into a program, and is not meant for real use.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { BYTES = 32, SIGNATURE_BYTES = 2 * BYTES };

// sponge.c
struct sponge {
    uint32_t words[12];
    unsigned position;
};

void sponge_start(struct sponge *sponge, const char *purpose);
// Each piece is padded, so different cuts of the same bytes give different hashes.
void sponge_absorb(struct sponge *sponge, const void *bytes, size_t size);
void sponge_squeeze(struct sponge *sponge, uint8_t *bytes, size_t size);

// field.c. Integers modulo 2^255 - 19, in limbs of 51 bits.
struct element {
    uint64_t limbs[5];
};

void field_add(struct element *sum, const struct element *a, const struct element *b);
void field_subtract(struct element *difference, const struct element *a, const struct element *b);
void field_multiply(struct element *product, const struct element *a, const struct element *b);
// To the power of 2^bits - less, where `less` is at most 32.
void field_power(struct element *power, const struct element *base, int bits, unsigned less);
void field_decode(struct element *element, const uint8_t bytes[BYTES]);
void field_encode(uint8_t bytes[BYTES], const struct element *element);

// curve.c. Points and scalars are passed in their little-endian encodings.
void curve_multiply_base(uint8_t point[BYTES], const uint8_t scalar[BYTES]);
// Gives s * B - h * point. False if `point` is not on the curve.
bool curve_combine(uint8_t result[BYTES], const uint8_t s[BYTES], const uint8_t h[BYTES],
                   const uint8_t point[BYTES]);
void scalar_reduce(uint8_t scalar[BYTES], const uint8_t wide[2 * BYTES]);
void scalar_multiply_add(uint8_t result[BYTES], const uint8_t a[BYTES], const uint8_t b[BYTES],
                         const uint8_t c[BYTES]);

// schnorr.c
struct key {
    uint8_t seed[BYTES];
    uint8_t scalar[BYTES];
};

struct message {
    const char *context;
    const void *bytes;
    size_t size;
};

void key_expand(struct key *key);
void sign(uint8_t signature[SIGNATURE_BYTES], const struct key *key, struct message message);
bool verify(const uint8_t signature[SIGNATURE_BYTES], const uint8_t public[BYTES],
            struct message message);
