// Built with: cc @compile_flags.txt libsodium.c harness.c -lsodium
// The operations of `harness.c` on libsodium. Masked, each must give the stock answers.
#include "harness.h"

#include <sodium.h>
#include <stdlib.h>

static void *load_eddsa(struct bytes seed) {
    REQUIRE(sodium_init() >= 0 && seed.size == crypto_sign_SEEDBYTES);
    unsigned char public_key[crypto_sign_PUBLICKEYBYTES];
    unsigned char *key = allocated(malloc(crypto_sign_SECRETKEYBYTES));
    REQUIRE(crypto_sign_seed_keypair(public_key, key, seed.data) == 0);
    return key;
}

static void eddsa(const struct request *request, void *key) {
    unsigned char signature[crypto_sign_BYTES];
    struct bytes message = request->input;
    REQUIRE(crypto_sign_detached(signature, NULL, message.data, message.size, key) == 0);
    answer(signature, sizeof signature);
}

static void unload_eddsa(void *key) {
    sodium_memzero(key, crypto_sign_SECRETKEYBYTES);
    free(key);
}

static void sha512(const struct request *request, void *unused) {
    (void)unused;
    unsigned char digest[crypto_hash_sha512_BYTES];
    REQUIRE(crypto_hash_sha512(digest, request->text.data, request->text.size) == 0);
    answer(digest, sizeof digest);
}

const struct operation operations[] = {
    {"eddsa", eddsa, load_eddsa, unload_eddsa},
    {"sha512", sha512, NULL, NULL},
    {0},
};
