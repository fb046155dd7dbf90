// Part of `main.c`'s program: keys, signing and verifying.
#include "signer.h"

#include <string.h>

static void squeeze_scalar(struct sponge *sponge, uint8_t scalar[BYTES]) {
    uint8_t wide[2 * BYTES];
    sponge_squeeze(sponge, wide, sizeof wide);
    scalar_reduce(scalar, wide);
}

static void hash_message(uint8_t scalar[BYTES], const char *purpose, const uint8_t first[BYTES],
                         const uint8_t public[BYTES], struct message message) {
    struct sponge sponge;
    sponge_start(&sponge, purpose);
    sponge_absorb(&sponge, first, BYTES);
    sponge_absorb(&sponge, public, BYTES);
    sponge_absorb(&sponge, message.context, strlen(message.context));
    sponge_absorb(&sponge, message.bytes, message.size);
    squeeze_scalar(&sponge, scalar);
}

void key_expand(struct key *key) {
    struct sponge sponge;
    sponge_start(&sponge, "scalar");
    sponge_absorb(&sponge, key->seed, BYTES);
    squeeze_scalar(&sponge, key->scalar);
}

void sign(uint8_t signature[SIGNATURE_BYTES], const struct key *key, struct message message) {
    uint8_t public[BYTES], nonce[BYTES], challenge[BYTES];
    curve_multiply_base(public, key->scalar);
    hash_message(nonce, "nonce", key->seed, public, message);
    curve_multiply_base(signature, nonce);
    hash_message(challenge, "challenge", signature, public, message);
    scalar_multiply_add(signature + BYTES, challenge, key->scalar, nonce);
}

bool verify(const uint8_t signature[SIGNATURE_BYTES], const uint8_t public[BYTES],
            struct message message) {
    uint8_t challenge[BYTES], commitment[BYTES];
    hash_message(challenge, "challenge", signature, public, message);
    return curve_combine(commitment, signature + BYTES, challenge, public) &&
           !memcmp(commitment, signature, BYTES);
}
