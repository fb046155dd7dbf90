// Built with: cc @compile_flags.txt wolfssl.c harness.c -lwolfssl
// The operations of `harness.c` on wolfSSL. Masked, each must give the stock answers.
#include "harness.h"

#include <wolfssl/options.h>

#include <stdlib.h>
#include <wolfssl/wolfcrypt/aes.h>
#include <wolfssl/wolfcrypt/asn.h>
#include <wolfssl/wolfcrypt/chacha.h>
#include <wolfssl/wolfcrypt/curve25519.h>
#include <wolfssl/wolfcrypt/ecc.h>
#include <wolfssl/wolfcrypt/ed25519.h>
#include <wolfssl/wolfcrypt/rsa.h>

enum { LONGEST_RSA_SIGNATURE = 512, LONGEST_DIGEST_INFO = 128 };

struct ecdsa_signer {
    WC_RNG random;
    ecc_key key;
};

struct rsa_signer {
    WC_RNG random;
    RsaKey key;
};

static void aes(const struct request *request, void *unused) {
    (void)unused;
    Aes context;
    REQUIRE(wc_AesInit(&context, NULL, INVALID_DEVID) == 0);
    REQUIRE(wc_AesSetKey(&context, request->key.data, request->key.size, request->input.data,
                         AES_ENCRYPTION) == 0);
    REQUIRE(wc_AesCbcEncrypt(&context, request->output, request->text.data, request->text.size) ==
            0);
    wc_AesFree(&context);
    answer(request->output, request->text.size);
}

static void chacha20(const struct request *request, void *unused) {
    (void)unused;
    ChaCha context;
    REQUIRE(wc_Chacha_SetKey(&context, request->key.data, request->key.size) == 0);
    REQUIRE(wc_Chacha_SetIV(&context, request->input.data, 1) == 0);
    REQUIRE(wc_Chacha_Process(&context, request->output, request->text.data, request->text.size) ==
            0);
    answer(request->output, request->text.size);
}

static void *load_ecdh(struct bytes bytes) {
    curve25519_key *key = allocated(malloc(sizeof *key));
    REQUIRE(wc_curve25519_init(key) == 0);
    REQUIRE(wc_curve25519_import_private_ex(bytes.data, bytes.size, key, EC25519_LITTLE_ENDIAN) ==
            0);
    return key;
}

static void ecdh(const struct request *request, void *key) {
    curve25519_key peer;
    unsigned char shared[CURVE25519_KEYSIZE];
    word32 size = sizeof shared;
    REQUIRE(wc_curve25519_init(&peer) == 0);
    REQUIRE(wc_curve25519_import_public_ex(request->input.data, request->input.size, &peer,
                                           EC25519_LITTLE_ENDIAN) == 0);
    REQUIRE(wc_curve25519_shared_secret_ex(key, &peer, shared, &size, EC25519_LITTLE_ENDIAN) == 0);
    answer(shared, size);
    wc_curve25519_free(&peer);
}

static void unload_ecdh(void *key) {
    wc_curve25519_free(key);
    free(key);
}

static void *load_ecdsa(struct bytes der) {
    struct ecdsa_signer *signer = allocated(malloc(sizeof *signer));
    word32 next = 0;
    REQUIRE(wc_InitRng(&signer->random) == 0 && wc_ecc_init(&signer->key) == 0);
    REQUIRE(wc_EccPrivateKeyDecode(der.data, &next, &signer->key, der.size) == 0);
    return signer;
}

static void ecdsa(const struct request *request, void *loaded) {
    struct ecdsa_signer *signer = loaded;
    unsigned char signature[ECC_MAX_SIG_SIZE];
    word32 size = sizeof signature;
    REQUIRE(wc_ecc_sign_hash(request->input.data, request->input.size, signature, &size,
                             &signer->random, &signer->key) == 0);
    answer(signature, size);
}

static void unload_ecdsa(void *loaded) {
    struct ecdsa_signer *signer = loaded;
    wc_ecc_free(&signer->key);
    wc_FreeRng(&signer->random);
    free(signer);
}

static void *load_eddsa(struct bytes seed) {
    ed25519_key *key = allocated(malloc(sizeof *key));
    unsigned char public_key[ED25519_PUB_KEY_SIZE];
    REQUIRE(wc_ed25519_init(key) == 0);
    REQUIRE(wc_ed25519_import_private_only(seed.data, seed.size, key) == 0);
    REQUIRE(wc_ed25519_make_public(key, public_key, sizeof public_key) == 0);
    REQUIRE(wc_ed25519_import_public(public_key, sizeof public_key, key) == 0);
    return key;
}

static void eddsa(const struct request *request, void *key) {
    unsigned char signature[ED25519_SIG_SIZE];
    word32 size = sizeof signature;
    REQUIRE(wc_ed25519_sign_msg(request->input.data, request->input.size, signature, &size, key) ==
            0);
    answer(signature, size);
}

static void unload_eddsa(void *key) {
    wc_ed25519_free(key);
    free(key);
}

static void *load_rsa(struct bytes der) {
    struct rsa_signer *signer = allocated(malloc(sizeof *signer));
    word32 next = 0;
    REQUIRE(wc_InitRng(&signer->random) == 0 && wc_InitRsaKey(&signer->key, NULL) == 0);
    REQUIRE(wc_RsaPrivateKeyDecode(der.data, &next, &signer->key, der.size) == 0);
    return signer;
}

static void rsa(const struct request *request, void *loaded) {
    struct rsa_signer *signer = loaded;
    unsigned char info[LONGEST_DIGEST_INFO];
    unsigned char signature[LONGEST_RSA_SIGNATURE];
    word32 info_size = wc_EncodeSignature(info, request->input.data, request->input.size, SHA256h);
    int size =
        wc_RsaSSL_Sign(info, info_size, signature, sizeof signature, &signer->key, &signer->random);
    REQUIRE(size > 0);
    answer(signature, size);
}

static void unload_rsa(void *loaded) {
    struct rsa_signer *signer = loaded;
    wc_FreeRsaKey(&signer->key);
    wc_FreeRng(&signer->random);
    free(signer);
}

const struct operation operations[] = {
    {"aes", aes, NULL, NULL},
    {"chacha20", chacha20, NULL, NULL},
    {"ecdh", ecdh, load_ecdh, unload_ecdh},
    {"ecdsa", ecdsa, load_ecdsa, unload_ecdsa},
    {"eddsa", eddsa, load_eddsa, unload_eddsa},
    {"rsa", rsa, load_rsa, unload_rsa},
    {0},
};
