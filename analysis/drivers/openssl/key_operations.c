// Generates keys of every type and signs, agrees, decrypts, copies and exports with them.
#include "driver.h"

#include <openssl/core_names.h>
#include <openssl/param_build.h>
#include <string.h>

enum { LARGEST_RESULT = 1024, MESSAGE_SIZE = 32 };

static const unsigned char message[MESSAGE_SIZE] = "a message that anyone may read";

static void sign_and_verify(const struct key_type *type, EVP_PKEY *key) {
    unsigned char signature[LARGEST_RESULT];
    size_t size = sizeof signature;
    EVP_MD_CTX *context = MADE(EVP_MD_CTX_new());
    MUST(EVP_DigestSignInit_ex(context, NULL, type->digest, NULL, NULL, key, NULL));
    MUST(EVP_DigestSign(context, signature, &size, message, sizeof message));
    MUST(EVP_MD_CTX_reset(context));
    MUST(EVP_DigestVerifyInit_ex(context, NULL, type->digest, NULL, NULL, key, NULL));
    MUST(EVP_DigestVerify(context, signature, size, message, sizeof message));
    EVP_MD_CTX_free(context);
}

// Each of the other ways to sign enters the library elsewhere, and so needs its own gate.
static void sign_in_steps(const struct key_type *type, EVP_PKEY *key) {
    unsigned char signature[LARGEST_RESULT];
    size_t size;
    EVP_MD_CTX *context = MADE(EVP_MD_CTX_new());
    MUST(EVP_DigestSignInit(context, NULL, EVP_get_digestbyname(type->digest), NULL, key));
    MUST(EVP_DigestSignUpdate(context, message, sizeof message));
    MUST(EVP_DigestSignFinal(context, NULL, &size));
    MUST(EVP_DigestSignFinal(context, signature, &size));
    EVP_MD_CTX_free(context);
    EVP_PKEY_CTX *bare = MADE(EVP_PKEY_CTX_new(key, NULL));
    MUST(EVP_PKEY_sign_init(bare));
    MUST(EVP_PKEY_sign(bare, NULL, &size, message, sizeof message));
    MUST(EVP_PKEY_sign(bare, signature, &size, message, sizeof message));
    EVP_PKEY_CTX_free(bare);
}

static void agree(EVP_PKEY *key, EVP_PKEY *peer) {
    unsigned char shared[LARGEST_RESULT];
    size_t size = sizeof shared;
    EVP_PKEY_CTX *context = MADE(EVP_PKEY_CTX_new(key, NULL));
    MUST(EVP_PKEY_derive_init(context));
    MUST(EVP_PKEY_derive_set_peer_ex(context, peer, 0));
    MUST(EVP_PKEY_derive(context, shared, &size));
    if (EVP_PKEY_is_a(key, "EC")) {
        MUST(EVP_PKEY_CTX_set_ecdh_kdf_type(context, EVP_PKEY_ECDH_KDF_X9_63));
        MUST(EVP_PKEY_CTX_set_ecdh_kdf_md(context, EVP_sha256()));
        MUST(EVP_PKEY_CTX_set_ecdh_kdf_outlen(context, MESSAGE_SIZE));
        size = sizeof shared;
        MUST(EVP_PKEY_derive(context, shared, &size));
    }
    EVP_PKEY_CTX_free(context);
    unsigned char *encoded;
    size = EVP_PKEY_get1_encoded_public_key(key, &encoded);
    look_and_free(encoded, size);
}

static void encrypt_and_decrypt(EVP_PKEY *key, int padding) {
    unsigned char sealed[LARGEST_RESULT];
    unsigned char opened[LARGEST_RESULT];
    size_t sealed_size = sizeof sealed;
    size_t opened_size = sizeof opened;
    EVP_PKEY_CTX *context = MADE(EVP_PKEY_CTX_new(key, NULL));
    MUST(EVP_PKEY_encrypt_init(context));
    MUST(!padding || EVP_PKEY_CTX_set_rsa_padding(context, padding) > 0);
    MUST(EVP_PKEY_encrypt(context, sealed, &sealed_size, secret_bytes, MESSAGE_SIZE));
    MUST(EVP_PKEY_decrypt_init(context));
    MUST(!padding || EVP_PKEY_CTX_set_rsa_padding(context, padding) > 0);
    MUST(EVP_PKEY_decrypt(context, opened, &opened_size, sealed, sealed_size));
    EVP_PKEY_CTX_free(context);
}

static void wrap_and_unwrap(EVP_PKEY *key) {
    unsigned char sealed[LARGEST_RESULT];
    unsigned char shared[LARGEST_RESULT];
    unsigned char iv[EVP_MAX_IV_LENGTH];
    unsigned char *recipients[] = {sealed};
    int size;
    EVP_CIPHER_CTX *envelope = MADE(EVP_CIPHER_CTX_new());
    MUST(EVP_SealInit(envelope, EVP_aes_256_cbc(), recipients, &size, iv, &key, 1));
    MUST(EVP_OpenInit(envelope, EVP_aes_256_cbc(), sealed, size, iv, key));
    EVP_CIPHER_CTX_free(envelope);

    size_t sealed_size = sizeof sealed;
    size_t shared_size = sizeof shared;
    EVP_PKEY_CTX *context = MADE(EVP_PKEY_CTX_new(key, NULL));
    MUST(EVP_PKEY_encapsulate_init(context, NULL));
    MUST(EVP_PKEY_CTX_set_kem_op(context, "RSASVE"));
    MUST(EVP_PKEY_encapsulate(context, sealed, &sealed_size, shared, &shared_size));
    EVP_PKEY_CTX_free(context);
}

static void look_at_parameters(OSSL_PARAM *parameters) {
    for (OSSL_PARAM *parameter = parameters; parameter->key; parameter++)
        look(parameter->data, parameter->data_size);
    OSSL_PARAM_free(parameters);
}

static void export_and_import(const struct key_type *type, EVP_PKEY *key) {
    OSSL_PARAM *parameters = NULL;
    EVP_PKEY *imported = NULL;
    MUST(EVP_PKEY_todata(key, EVP_PKEY_KEYPAIR, &parameters));
    EVP_PKEY_CTX *context = MADE(EVP_PKEY_CTX_new_from_name(NULL, type->algorithm, NULL));
    MUST(EVP_PKEY_fromdata_init(context));
    MUST(EVP_PKEY_fromdata(context, &imported, EVP_PKEY_KEYPAIR, parameters));
    look_at_parameters(parameters);
    EVP_PKEY_CTX_free(context);
    EVP_PKEY_free(MADE(EVP_PKEY_dup(imported)));
    EVP_PKEY_free(imported);
}

static void build_parameters(void) {
    BIGNUM *number = MADE(BN_bin2bn(secret_bytes, MESSAGE_SIZE, MADE(BN_secure_new())));
    OSSL_PARAM_BLD *builder = MADE(OSSL_PARAM_BLD_new());
    MUST(OSSL_PARAM_BLD_push_BN(builder, "number", number));
    MUST(OSSL_PARAM_BLD_push_octet_string(builder, "bytes", secret_bytes, MESSAGE_SIZE));
    OSSL_PARAM *parameters = MADE(OSSL_PARAM_BLD_to_param(builder));
    void *bytes = NULL;
    size_t size;
    MUST(OSSL_PARAM_get_octet_string(&parameters[1], &bytes, 0, &size));
    look_and_free(bytes, size);
    look_at_parameters(MADE(OSSL_PARAM_dup(parameters)));
    look_at_parameters(parameters);
    OSSL_PARAM_BLD_free(builder);
    look_and_free(BN_bn2hex(number), 1);
    look_and_free(BN_bn2dec(number), 1);
    ASN1_INTEGER *integer = MADE(BN_to_ASN1_INTEGER(number, NULL));
    look_at_string(integer);
    ASN1_INTEGER_free(integer);
    BN_clear_free(number);
}

// Programs written for OpenSSL 1.1 work on copies of the keys in the older structures.
static void use_older_structures(EVP_PKEY *key) {
    unsigned char result[LARGEST_RESULT];
    unsigned size;
    EVP_PKEY *wrapped = MADE(EVP_PKEY_new());
    if (EVP_PKEY_is_a(key, "RSA")) {
        MUST(EVP_PKEY_assign_RSA(wrapped, MADE(EVP_PKEY_get1_RSA(key))));
        MUST(RSA_sign(NID_sha256, message, sizeof message, result, &size,
                      (RSA *)EVP_PKEY_get0_RSA(wrapped)));
    } else {
        EC_KEY *ec = MADE(EVP_PKEY_get1_EC_KEY(key));
        MUST(EVP_PKEY_assign_EC_KEY(wrapped, ec));
        MUST(ECDSA_sign(0, message, sizeof message, result, &size, ec));
        MUST(ECDH_compute_key(result, MESSAGE_SIZE, EC_KEY_get0_public_key(ec), ec, NULL));
        unsigned char *point;
        size = EC_KEY_key2buf(ec, POINT_CONVERSION_UNCOMPRESSED, &point, NULL);
        look_and_free(point, size);
    }
    sign_and_verify(&(struct key_type){.digest = "SHA256"}, wrapped);
    EVP_PKEY_free(wrapped);
}

static void check(EVP_PKEY *key) {
    EVP_PKEY_CTX *context = MADE(EVP_PKEY_CTX_new(key, NULL));
    MUST(EVP_PKEY_private_check(context));
    MUST(EVP_PKEY_pairwise_check(context));
    EVP_PKEY_CTX_free(context);
}

static void use_key(const struct key_type *type, EVP_PKEY *key, EVP_PKEY *fresh) {
    if (type->signs) {
        sign_and_verify(type, key);
        // Only the loaded key signs, so that signing is always seen to need a long-term secret.
        X509 *certificate = make_certificate(fresh, key, type->digest);
        look_at_certificate(certificate);
        X509_free(certificate);
    }
    if (!type->signs || !strcmp(type->algorithm, "EC"))
        agree(key, fresh);
    if (!strcmp(type->algorithm, "RSA")) {
        encrypt_and_decrypt(key, RSA_PKCS1_PADDING);
        encrypt_and_decrypt(key, RSA_PKCS1_OAEP_PADDING);
        wrap_and_unwrap(key);
    }
    // Testing the primes of a full-sized key would take most of the trace's time.
    check(strncmp(type->algorithm, "RSA", 3) == 0 ? fresh : key);
    if (!strcmp(type->algorithm, "SM2"))
        encrypt_and_decrypt(key, 0);
    if (!strcmp(type->name, "rsa") || !strcmp(type->name, "p256")) {
        sign_in_steps(type, key);
        use_older_structures(key);
    }
    export_and_import(type, key);
}

void run_key_operations(void) {
    for (const struct key_type *type = key_types; type < key_types + key_type_count; type++) {
        if (!is_prepared(type->name))
            continue;
        // Finding large primes would take most of the trace's time, and show nothing more.
        struct key_type quick = *type;
        if (!strncmp(type->algorithm, "RSA", 3))
            quick.parameter = "768";
        EVP_PKEY *key = load_key(type->name);
        EVP_PKEY *fresh = MADE(generate_key(&quick));
        use_key(type, key, fresh);
        EVP_PKEY_free(fresh);
        EVP_PKEY_free(key);
    }
    build_parameters();
}
