// Built with: cc @compile_flags.txt mbedtls.c harness.c -lmbedcrypto
// The operations of `harness.c` on Mbed TLS. Masked, each must give the stock answers.
#include "harness.h"

#include <mbedtls/aes.h>
#include <mbedtls/base64.h>
#include <mbedtls/chacha20.h>
#include <mbedtls/ctr_drbg.h>
#include <mbedtls/ecdh.h>
#include <mbedtls/entropy.h>
#include <mbedtls/pk.h>
#include <mbedtls/platform_util.h>
#include <stdlib.h>
#include <string.h>

enum { X25519_SIZE = 32 };

struct party {
    mbedtls_entropy_context entropy;
    mbedtls_ctr_drbg_context random;
    mbedtls_pk_context signing;
    mbedtls_ecp_keypair agreeing;
};

static void aes(const struct request *request, void *unused) {
    (void)unused;
    mbedtls_aes_context context;
    unsigned char iv[16];
    memcpy(iv, request->input.data, sizeof iv);
    mbedtls_aes_init(&context);
    REQUIRE(mbedtls_aes_setkey_enc(&context, request->key.data, 8 * request->key.size) == 0);
    REQUIRE(mbedtls_aes_crypt_cbc(&context, MBEDTLS_AES_ENCRYPT, request->text.size, iv,
                                  request->text.data, request->output) == 0);
    mbedtls_aes_free(&context);
    answer(request->output, request->text.size);
}

// Not a case, and not traced: what the library does for each block where there is no AES-NI.
static void aes_by_tables(const struct request *request, void *unused) {
    (void)unused;
    mbedtls_aes_context context;
    mbedtls_aes_init(&context);
    REQUIRE(mbedtls_aes_setkey_enc(&context, request->key.data, 8 * request->key.size) == 0);
    for (size_t at = 0; at < request->text.size; at += 16)
        mbedtls_internal_aes_encrypt(&context, request->text.data + at, request->output + at);
    mbedtls_aes_free(&context);
    answer(request->output, request->text.size);
}

// Decodes the text and encodes it again, as when a key is read from PEM and written back.
static void base64(const struct request *request, void *unused) {
    (void)unused;
    struct bytes text = request->text;
    size_t room = 2 * text.size + 1;
    size_t decoded;
    size_t encoded;
    unsigned char *both = allocated(malloc(room));
    REQUIRE(mbedtls_base64_decode(both, room, &decoded, text.data, text.size) == 0);
    REQUIRE(mbedtls_base64_encode(both + decoded, room - decoded, &encoded, both, decoded) == 0);
    answer(both, decoded + encoded);
    mbedtls_platform_zeroize(both, room);
    free(both);
}

static void chacha20(const struct request *request, void *unused) {
    (void)unused;
    REQUIRE(mbedtls_chacha20_crypt(request->key.data, request->input.data, 1, request->text.size,
                                   request->text.data, request->output) == 0);
    answer(request->output, request->text.size);
}

static struct party *new_party(void) {
    struct party *party = allocated(malloc(sizeof *party));
    mbedtls_entropy_init(&party->entropy);
    mbedtls_ctr_drbg_init(&party->random);
    mbedtls_pk_init(&party->signing);
    mbedtls_ecp_keypair_init(&party->agreeing);
    REQUIRE(mbedtls_ctr_drbg_seed(&party->random, mbedtls_entropy_func, &party->entropy, NULL, 0) ==
            0);
    return party;
}

static void free_party(void *loaded) {
    struct party *party = loaded;
    mbedtls_ecp_keypair_free(&party->agreeing);
    mbedtls_pk_free(&party->signing);
    mbedtls_ctr_drbg_free(&party->random);
    mbedtls_entropy_free(&party->entropy);
    free(party);
}

static void *load_ecdh(struct bytes key) {
    struct party *party = new_party();
    REQUIRE(mbedtls_ecp_read_key(MBEDTLS_ECP_DP_CURVE25519, &party->agreeing, key.data, key.size) ==
            0);
    return party;
}

static void ecdh(const struct request *request, void *loaded) {
    struct party *party = loaded;
    mbedtls_ecp_group *group = &party->agreeing.grp;
    mbedtls_ecp_point peer;
    mbedtls_mpi shared;
    unsigned char bytes[X25519_SIZE];
    mbedtls_ecp_point_init(&peer);
    mbedtls_mpi_init(&shared);
    REQUIRE(mbedtls_ecp_point_read_binary(group, &peer, request->input.data, X25519_SIZE) == 0);
    REQUIRE(mbedtls_ecdh_compute_shared(group, &shared, &peer, &party->agreeing.d,
                                        mbedtls_ctr_drbg_random, &party->random) == 0);
    REQUIRE(mbedtls_mpi_write_binary_le(&shared, bytes, sizeof bytes) == 0);
    answer(bytes, sizeof bytes);
    mbedtls_mpi_free(&shared);
    mbedtls_ecp_point_free(&peer);
}

static void *load_signer(struct bytes key) {
    struct party *party = new_party();
    REQUIRE(mbedtls_pk_parse_key(&party->signing, key.data, key.size, NULL, 0) == 0);
    return party;
}

static void sign(const struct request *request, void *loaded) {
    struct party *party = loaded;
    unsigned char signature[MBEDTLS_PK_SIGNATURE_MAX_SIZE];
    size_t size;
    REQUIRE(mbedtls_pk_sign(&party->signing, MBEDTLS_MD_SHA256, request->input.data,
                            request->input.size, signature, &size, mbedtls_ctr_drbg_random,
                            &party->random) == 0);
    answer(signature, size);
}

const struct operation operations[] = {
    {"aes", aes, NULL, NULL},
    {"aes-by-tables", aes_by_tables, NULL, NULL},
    {"base64", base64, NULL, NULL},
    {"chacha20", chacha20, NULL, NULL},
    {"ecdh", ecdh, load_ecdh, free_party},
    {"ecdsa", sign, load_signer, free_party},
    {"rsa", sign, load_signer, free_party},
    {0},
};
