// Built with: cc @compile_flags.txt openssl.c harness.c -lcrypto
// The operations of `harness.c` on OpenSSL. Masked, each must give the stock answers.
#include "harness.h"

#include <openssl/evp.h>

enum { X25519_SIZE = 32, LONGEST_SIGNATURE = 144 };

static void *load_ecdh(struct bytes key) {
    return allocated(EVP_PKEY_new_raw_private_key(EVP_PKEY_X25519, NULL, key.data, key.size));
}

static void ecdh(const struct request *request, void *key) {
    struct bytes input = request->input;
    EVP_PKEY *peer = EVP_PKEY_new_raw_public_key(EVP_PKEY_X25519, NULL, input.data, input.size);
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new(key, NULL);
    unsigned char shared[X25519_SIZE];
    size_t size = sizeof shared;
    REQUIRE(peer && context && EVP_PKEY_derive_init(context) == 1);
    REQUIRE(EVP_PKEY_derive_set_peer(context, peer) == 1);
    REQUIRE(EVP_PKEY_derive(context, shared, &size) == 1);
    answer(shared, size);
    EVP_PKEY_CTX_free(context);
    EVP_PKEY_free(peer);
}

static void *load_ecdsa(struct bytes key) {
    const unsigned char *next = key.data;
    return allocated(d2i_PrivateKey(EVP_PKEY_EC, NULL, &next, (long)key.size));
}

static void ecdsa(const struct request *request, void *key) {
    struct bytes digest = request->input;
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new(key, NULL);
    unsigned char signature[LONGEST_SIGNATURE];
    size_t size = sizeof signature;
    REQUIRE(context && EVP_PKEY_sign_init(context) == 1);
    REQUIRE(EVP_PKEY_sign(context, signature, &size, digest.data, digest.size) == 1);
    answer(signature, size);
    EVP_PKEY_CTX_free(context);
}

// Not a case: the stock build judges signatures with random nonces, which come as the text.
static void verify(const struct request *request, void *key) {
    struct bytes digest = request->input;
    struct bytes signature = request->text;
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new(key, NULL);
    REQUIRE(context && EVP_PKEY_verify_init(context) == 1);
    unsigned char is_valid =
        EVP_PKEY_verify(context, signature.data, signature.size, digest.data, digest.size) == 1;
    answer(&is_valid, 1);
    EVP_PKEY_CTX_free(context);
}

static void unload(void *key) {
    EVP_PKEY_free(key);
}

const struct operation operations[] = {
    {"ecdh", ecdh, load_ecdh, unload},
    {"ecdsa", ecdsa, load_ecdsa, unload},
    {"verify", verify, load_ecdsa, unload},
    {0},
};
