// Gives a secret to every cipher, digest, MAC, key derivation and generator that the library has.
#include "driver.h"

#include <openssl/cmac.h>
#include <openssl/core_names.h>
#include <openssl/hmac.h>
#include <openssl/kdf.h>
#include <openssl/rand.h>
#include <string.h>

enum { TEXT_SIZE = 64, ROOM = 256, KEY_SIZE = 32 };

static const unsigned char text[TEXT_SIZE];

// The algorithms differ in what they accept, and setting a key is what matters here, so a call
// that one of them turns down is no failure.
static void use_cipher(EVP_CIPHER *cipher, void *unused) {
    (void)unused;
    unsigned char out[ROOM];
    int size;
    for (int encrypting = 0; encrypting < 2; encrypting++) {
        EVP_CIPHER_CTX *context = MADE(EVP_CIPHER_CTX_new());
        EVP_CIPHER_CTX *copy = MADE(EVP_CIPHER_CTX_new());
        if (EVP_CipherInit_ex2(context, cipher, secret_bytes, text, encrypting, NULL) > 0) {
            EVP_CipherUpdate(context, out, &size, secret_bytes, TEXT_SIZE - 1);
            // Copies of a SIV context share parts that each of them frees.
            if (EVP_CIPHER_get_mode(cipher) != EVP_CIPH_SIV_MODE)
                EVP_CIPHER_CTX_copy(copy, context);
            EVP_CipherFinal_ex(context, out, &size);
        }
        EVP_CIPHER_CTX_free(copy);
        EVP_CIPHER_CTX_free(context);
    }
}

static void use_digest(EVP_MD *digest, void *unused) {
    (void)unused;
    unsigned char out[ROOM];
    EVP_MD_CTX *context = MADE(EVP_MD_CTX_new());
    EVP_MD_CTX *copy = MADE(EVP_MD_CTX_new());
    MUST(EVP_DigestInit_ex(context, digest, NULL));
    MUST(EVP_DigestUpdate(context, secret_bytes, sizeof secret_bytes - 1));
    MUST(EVP_MD_CTX_copy_ex(copy, context));
    EVP_DigestFinal_ex(copy, out, NULL);
    EVP_MD_CTX_free(copy);
    EVP_MD_CTX_free(context);
}

static OSSL_PARAM named(const char *key, const char *value) {
    return OSSL_PARAM_construct_utf8_string(key, (char *)value, 0);
}

static OSSL_PARAM bytes(const char *key, const void *value, size_t size) {
    return OSSL_PARAM_construct_octet_string(key, (void *)value, size);
}

static void use_mac(EVP_MAC *mac, void *unused) {
    (void)unused;
    unsigned char out[ROOM];
    size_t size;
    OSSL_PARAM parameters[] = {
        named(OSSL_MAC_PARAM_DIGEST, "SHA256"),
        named(OSSL_MAC_PARAM_CIPHER, EVP_MAC_is_a(mac, "GMAC") ? "AES-256-GCM" : "AES-256-CBC"),
        bytes(OSSL_MAC_PARAM_IV, text, 12), OSSL_PARAM_END};
    EVP_MAC_CTX *context = MADE(EVP_MAC_CTX_new(mac));
    size_t key_size = EVP_MAC_is_a(mac, "SIPHASH") ? 16 : KEY_SIZE;
    if (EVP_MAC_init(context, secret_bytes, key_size, parameters) > 0) {
        MUST(EVP_MAC_update(context, text, sizeof text));
        EVP_MAC_CTX_free(EVP_MAC_CTX_dup(context));
        MUST(EVP_MAC_final(context, out, &size, sizeof out));
    }
    EVP_MAC_CTX_free(context);
}

static void use_mac_key(const char *algorithm, size_t key_size, const char *digest) {
    unsigned char out[ROOM];
    size_t size = sizeof out;
    EVP_PKEY *key = EVP_PKEY_new_raw_private_key_ex(NULL, algorithm, NULL, secret_bytes, key_size);
    if (!key)
        return;
    EVP_MD_CTX *context = MADE(EVP_MD_CTX_new());
    MUST(EVP_DigestSignInit_ex(context, NULL, digest, NULL, NULL, key, NULL));
    MUST(EVP_DigestSign(context, out, &size, text, sizeof text));
    EVP_MD_CTX_free(context);
    EVP_PKEY_free(key);
}

static void use_older_macs(void) {
    unsigned char out[ROOM];
    size_t size;
    MADE(HMAC(EVP_sha1(), secret_bytes, sizeof secret_bytes, text, sizeof text, out, NULL));
    HMAC_CTX *hmac = MADE(HMAC_CTX_new());
    MUST(HMAC_Init_ex(hmac, secret_bytes, KEY_SIZE, EVP_sha512(), NULL));
    HMAC_CTX_free(hmac);
    CMAC_CTX *cmac = MADE(CMAC_CTX_new());
    MUST(CMAC_Init(cmac, secret_bytes, KEY_SIZE, EVP_aes_256_cbc(), NULL));
    MUST(CMAC_Final(cmac, out, &size));
    CMAC_CTX_free(cmac);
    use_mac_key("HMAC", KEY_SIZE, "SHA256");
    use_mac_key("POLY1305", KEY_SIZE, NULL);
    use_mac_key("SIPHASH", 16, NULL);
    use_mac_key("ED25519", KEY_SIZE, NULL);

    EVP_PKEY *key = NULL;
    EVP_PKEY_CTX *context = MADE(EVP_PKEY_CTX_new_id(EVP_PKEY_HMAC, NULL));
    MUST(EVP_PKEY_keygen_init(context));
    MUST(EVP_PKEY_CTX_set_mac_key(context, secret_bytes, KEY_SIZE));
    MUST(EVP_PKEY_keygen(context, &key));
    const unsigned char *raw = EVP_PKEY_get0_hmac(key, &size);
    look(raw, size);
    EVP_PKEY_CTX_free(context);
    EVP_PKEY_free(key);
}

static void use_derivation(EVP_KDF *kdf, void *unused) {
    (void)unused;
    unsigned char out[KEY_SIZE];
    unsigned small = 2;
    unsigned one = 1;
    bool needs_mac = EVP_KDF_is_a(kdf, "KBKDF");
    OSSL_PARAM parameters[] = {named(OSSL_KDF_PARAM_DIGEST, "SHA256"),
                               named(OSSL_KDF_PARAM_CIPHER, "AES-256-CBC"),
                               named(OSSL_KDF_PARAM_CEK_ALG, "AES-256-WRAP"),
                               named(OSSL_KDF_PARAM_SSHKDF_TYPE, "A"),
                               bytes(OSSL_KDF_PARAM_KEY, secret_bytes, KEY_SIZE),
                               bytes(OSSL_KDF_PARAM_SECRET, secret_bytes, KEY_SIZE),
                               bytes(OSSL_KDF_PARAM_PASSWORD, secret_bytes, KEY_SIZE),
                               bytes(OSSL_KDF_PARAM_SALT, text, 16),
                               bytes(OSSL_KDF_PARAM_SEED, text, 16),
                               bytes(OSSL_KDF_PARAM_CONSTANT, text, 5),
                               bytes(OSSL_KDF_PARAM_SSHKDF_XCGHASH, text, KEY_SIZE),
                               bytes(OSSL_KDF_PARAM_SSHKDF_SESSION_ID, text, KEY_SIZE),
                               OSSL_PARAM_construct_uint(OSSL_KDF_PARAM_ITER, &small),
                               OSSL_PARAM_construct_uint(OSSL_KDF_PARAM_SCRYPT_N, &small),
                               OSSL_PARAM_construct_uint(OSSL_KDF_PARAM_PKCS12_ID, &one),
                               needs_mac ? named(OSSL_KDF_PARAM_MAC, "HMAC")
                                         : OSSL_PARAM_construct_end(),
                               OSSL_PARAM_END};
    EVP_KDF_CTX *context = MADE(EVP_KDF_CTX_new(kdf));
    EVP_KDF_CTX_set_params(context, parameters);
    EVP_KDF_derive(context, out, sizeof out, NULL);
    EVP_KDF_CTX_free(context);
}

static void use_generator(const char *name) {
    unsigned char out[ROOM];
    OSSL_PARAM parameters[] = {named(OSSL_DRBG_PARAM_CIPHER, "AES-256-CTR"),
                               named(OSSL_DRBG_PARAM_DIGEST, "SHA256"),
                               named(OSSL_DRBG_PARAM_MAC, "HMAC"), OSSL_PARAM_END};
    EVP_RAND *algorithm = MADE(EVP_RAND_fetch(NULL, name, NULL));
    EVP_RAND_CTX *generator = MADE(EVP_RAND_CTX_new(algorithm, NULL));
    MUST(EVP_RAND_instantiate(generator, 128, 0, NULL, 0, parameters));
    MUST(EVP_RAND_generate(generator, out, sizeof out, 128, 0, NULL, 0));
    MUST(EVP_RAND_reseed(generator, 0, NULL, 0, NULL, 0));
    EVP_RAND_CTX_free(generator);
    EVP_RAND_free(algorithm);
}

static void use_cipher_stream(void) {
    BIO *stream = MADE(BIO_new(BIO_f_cipher()));
    BIO *sink = MADE(BIO_new(BIO_s_mem()));
    MUST(BIO_set_cipher(stream, EVP_aes_256_cbc(), secret_bytes, text, 1));
    MUST(BIO_write(BIO_push(stream, sink), text, sizeof text));
    MUST(BIO_flush(stream));
    look_at_memory_bio(sink);
    BIO_free_all(stream);
}

void run_symmetric(void) {
    unsigned char out[ROOM];
    EVP_CIPHER_do_all_provided(NULL, use_cipher, NULL);
    EVP_MD_do_all_provided(NULL, use_digest, NULL);
    EVP_MAC_do_all_provided(NULL, use_mac, NULL);
    EVP_KDF_do_all_provided(NULL, use_derivation, NULL);
    use_older_macs();
    use_cipher_stream();
    use_generator("CTR-DRBG");
    use_generator("HASH-DRBG");
    use_generator("HMAC-DRBG");
    MUST(RAND_priv_bytes(out, sizeof out));
    RAND_seed(secret_bytes, KEY_SIZE);
    MUST(RAND_poll());
    MUST(RAND_bytes(out, sizeof out));
}
