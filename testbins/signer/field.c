// Part of `main.c`'s program: arithmetic modulo 2^255 - 19.
#include "signer.h"

enum { LIMBS = 5, LIMB_BITS = 51, FOLD = 19 };

#define LIMB_MASK (((uint64_t)1 << LIMB_BITS) - 1)

typedef unsigned __int128 wide;

static void carry(struct element *element, wide limbs[LIMBS]) {
    for (int pass = 0; pass < 2; pass++)
        for (int i = 0; i < LIMBS; i++) {
            limbs[(i + 1) % LIMBS] += (limbs[i] >> LIMB_BITS) * (i == LIMBS - 1 ? FOLD : 1);
            limbs[i] &= LIMB_MASK;
        }
    for (int i = 0; i < LIMBS; i++)
        element->limbs[i] = (uint64_t)limbs[i];
}

void field_add(struct element *sum, const struct element *a, const struct element *b) {
    for (int i = 0; i < LIMBS; i++)
        sum->limbs[i] = a->limbs[i] + b->limbs[i];
}

// Adding eight times the modulus keeps every limb positive.
void field_subtract(struct element *difference, const struct element *a, const struct element *b) {
    wide limbs[LIMBS];
    for (int i = 0; i < LIMBS; i++)
        limbs[i] = a->limbs[i] + 8 * (LIMB_MASK - (i ? 0 : FOLD - 1)) - b->limbs[i];
    carry(difference, limbs);
}

void field_multiply(struct element *product, const struct element *a, const struct element *b) {
    wide limbs[LIMBS] = {0};
    for (int i = 0; i < LIMBS; i++)
        for (int j = 0; j < LIMBS; j++)
            limbs[(i + j) % LIMBS] +=
                (wide)a->limbs[i] * (b->limbs[j] * (i + j < LIMBS ? 1 : FOLD));
    carry(product, limbs);
}

void field_power(struct element *power, const struct element *base, int bits, unsigned less) {
    struct element result = {{1}};
    for (int bit = bits - 1; bit >= 0; bit--) {
        field_multiply(&result, &result, &result);
        if (bit >= 5 || -less >> bit & 1)
            field_multiply(&result, &result, base);
    }
    *power = result;
}

void field_decode(struct element *element, const uint8_t bytes[BYTES]) {
    *element = (struct element){0};
    for (int bit = 0; bit < LIMBS * LIMB_BITS; bit++)
        element->limbs[bit / LIMB_BITS] |= (uint64_t)(bytes[bit / 8] >> bit % 8 & 1)
                                           << bit % LIMB_BITS;
}

void field_encode(uint8_t bytes[BYTES], const struct element *element) {
    struct element reduced;
    field_subtract(&reduced, element, &(struct element){0});
    // It is at least the modulus if adding 19 carries out of the top.
    uint64_t excess = FOLD;
    for (int i = 0; i < LIMBS; i++)
        excess = (reduced.limbs[i] + excess) >> LIMB_BITS;
    reduced.limbs[0] += FOLD * excess;
    for (int i = 0; i + 1 < LIMBS; i++)
        reduced.limbs[i + 1] += reduced.limbs[i] >> LIMB_BITS;
    for (int i = 0; i < BYTES; i++)
        bytes[i] = 0;
    for (int bit = 0; bit < LIMBS * LIMB_BITS; bit++)
        bytes[bit / 8] |= (reduced.limbs[bit / LIMB_BITS] >> bit % LIMB_BITS & 1) << bit % 8;
}
