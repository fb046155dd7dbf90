// Private keys: their files, their operations, and the store of the PSA interface.
#include "driver.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HASH_SIZE = 32, PEM_HEADER = 64 };

static uint8_t output[LARGEST_FILE];
static const uint8_t hash[HASH_SIZE] = {1};

// Each label has a call of its own to the decoder, whose buffer holds the key whether or not it
// then parses. An encrypted key is decrypted in that same buffer. The last form is DER.
static const char *const labels[] = {"RSA ", "EC ", "", "ENCRYPTED "};

static const char *form_path(const char *name, size_t form) {
    static char path[64];
    snprintf(path, sizeof path, "connection/%s.%zu", name, form);
    return path;
}

void write_every_form(const char *name, struct pk *key) {
    static uint8_t der[LARGEST_FILE];
    int size = MBED(pk_write_key_der, key, der, sizeof der);
    MUST(size);
    const uint8_t *start = der + sizeof der - size;
    write_file(form_path(name, COUNT(labels)), start, size);
    for (size_t i = 0; i < COUNT(labels); i++) {
        char header[PEM_HEADER];
        char footer[PEM_HEADER];
        size_t written;
        snprintf(header, sizeof header, "-----BEGIN %sPRIVATE KEY-----\n", labels[i]);
        snprintf(footer, sizeof footer, "-----END %sPRIVATE KEY-----\n", labels[i]);
        ZERO(MBED(pem_write_buffer, header, footer, start, size, output, sizeof output, &written));
        write_file(form_path(name, i), output, written);
    }
}

static void parse_every_form(const char *name) {
    struct pk *pk = new_state();
    for (size_t form = 0; form <= COUNT(labels); form++) {
        size_t size = read_file(form_path(name, form), output, sizeof output);
        if (!MBED(pk_parse_key, pk, output, size, secret_bytes, HASH_SIZE))
            ZERO(MBED(pk_write_key_pem, pk, output, sizeof output));
        MBED(pk_free, pk);
        MBED(pk_parse_keyfile, pk, form_path(name, form), "passphrase");
        MBED(pk_free, pk);
    }
}

static void shrink_number(void) {
    void *number = new_state();
    ZERO(MBED(mpi_read_binary, number, secret_bytes, HASH_SIZE));
    ZERO(MBED(mpi_grow, number, HASH_SIZE));
    ZERO(MBED(mpi_shrink, number, 0));
    MBED(mpi_free, number);
}

// A program may use the file reader and the decoder itself.
static void read_as_a_program(void) {
    uint8_t *text;
    size_t size;
    ZERO(MBED(pk_load_file, "connection/ec.pem", &text, &size));
    look(text, size);
    const uint8_t **decoded = new_state();
    ZERO(MBED(pem_read_buffer, decoded, "-----BEGIN EC PRIVATE KEY-----",
              "-----END EC PRIVATE KEY-----", text, NULL, 0, &size));
    look(*decoded, 1);
    MBED(pem_free, decoded);
    free(text);
}

static void use_key(struct pk *key) {
    size_t size;
    ZERO(MBED(pk_sign, key, SHA256, hash, sizeof hash, output, &size, RANDOM));
    MBED(pk_check_pair, key, key);
}

static void use_rsa(struct pk *key) {
    uint8_t plain[LARGEST_FILE];
    size_t size;
    for (int padding = 0; padding < 2; padding++) {
        MBED(rsa_set_padding, key->key, padding, SHA256);
        use_key(key);
        ZERO(MBED(pk_encrypt, key, secret_bytes, HASH_SIZE, output, &size, sizeof output, RANDOM));
        ZERO(MBED(pk_decrypt, key, output, size, plain, &size, sizeof plain, RANDOM));
    }
}

static void agree(int curve) {
    void *ends[] = {new_state(), new_state()};
    uint8_t shared[LARGEST_FILE];
    size_t size;
    MBED(ecdh_init, ends[0]);
    MBED(ecdh_init, ends[1]);
    if (MBED(ecdh_setup, ends[0], curve))
        return;
    ZERO(MBED(ecdh_make_params, ends[0], &size, output, sizeof output, RANDOM));
    const uint8_t *next = output;
    ZERO(MBED(ecdh_read_params, ends[1], &next, output + size));
    ZERO(MBED(ecdh_make_public, ends[1], &size, output, sizeof output, RANDOM));
    ZERO(MBED(ecdh_calc_secret, ends[1], &size, shared, sizeof shared, RANDOM));
}

struct psa_attributes {
    uint16_t type, bits;
    uint32_t lifetime, id, usage, algorithm;
    uint8_t rest[64];
};

enum {
    PSA_AES = 0x2400,
    PSA_HMAC = 0x1100,
    PSA_DERIVE = 0x1200,
    PSA_EC_PAIR = 0x7112,
    PSA_RSA_PAIR = 0x7001,
    PSA_ANY_USE = 0x7f03,
    PSA_GCM = 0x05500200,
    PSA_HMAC_SHA256 = 0x03800009,
    PSA_HKDF_SHA256 = 0x08000109,
    PSA_ECDSA_SHA256 = 0x06000609,
    PSA_RSA_SHA256 = 0x06000209,
    PSA_ECDH = 0x09020000,
    PSA_INPUT_SECRET = 0x0101,
    PSA_INPUT_INFO = 0x0203,
};

static uint32_t import(int type, uint32_t algorithm, const void *bytes, size_t size) {
    struct psa_attributes wanted = {.type = type, .usage = PSA_ANY_USE, .algorithm = algorithm};
    uint32_t key = 0;
    uint32_t other = 0;
    CALL("psa_import_key", &wanted, bytes, size, &key);
    CALL("psa_copy_key", key, &wanted, &other);
    CALL("psa_export_key", key, output, sizeof output, &size);
    wanted.bits = type == PSA_RSA_PAIR ? 0 : 256;
    CALL("psa_generate_key", &wanted, &other);
    return key;
}

static void use_psa(struct pk *rsa) {
    if (!find_symbol("psa_crypto_init"))
        return;
    ZERO(CALL("psa_crypto_init", 0));
    size_t size;
    uint8_t bytes[LARGEST_FILE];
    uint32_t key = import(PSA_AES, PSA_GCM, secret_bytes, 32);
    CALL("psa_aead_encrypt", key, PSA_GCM, hash, 12, NULL, 0, hash, 32, bytes, 64, &size);
    key = import(PSA_HMAC, PSA_HMAC_SHA256, secret_bytes, 32);
    CALL("psa_mac_compute", key, PSA_HMAC_SHA256, hash, 32, bytes, 64, &size);
    key = import(PSA_EC_PAIR, PSA_ECDSA_SHA256, secret_bytes, 32);
    CALL("psa_sign_hash", key, PSA_ECDSA_SHA256, hash, 32, bytes, sizeof bytes, &size);
    key = import(PSA_EC_PAIR, PSA_ECDH, secret_bytes, 32);
    CALL("psa_export_public_key", key, bytes, sizeof bytes, &size);
    CALL("psa_raw_key_agreement", PSA_ECDH, key, bytes, size, output, sizeof output, &size);
    int length = MBED(pk_write_key_der, rsa, bytes, sizeof bytes);
    key = import(PSA_RSA_PAIR, PSA_RSA_SHA256, bytes + sizeof bytes - length, length);
    CALL("psa_sign_hash", key, PSA_RSA_SHA256, hash, 32, bytes, sizeof bytes, &size);

    void *derivation = new_state();
    struct psa_attributes derived = {.type = PSA_AES, .bits = 256, .usage = PSA_ANY_USE};
    key = import(PSA_DERIVE, PSA_HKDF_SHA256, secret_bytes, 32);
    CALL("psa_key_derivation_setup", derivation, PSA_HKDF_SHA256);
    CALL("psa_key_derivation_input_key", derivation, PSA_INPUT_SECRET, key);
    CALL("psa_key_derivation_input_bytes", derivation, PSA_INPUT_INFO, hash, 8);
    CALL("psa_key_derivation_output_key", &derived, derivation, &key);
    CALL("psa_key_derivation_abort", derivation);

    MBED(psa_crypto_free, 0);
}

void run_keys(void) {
    start();
    struct pk *rsa = load_key("rsa");
    struct pk *ec = load_key("ec");
    parse_every_form("rsa");
    parse_every_form("ec");
    shrink_number();
    read_as_a_program();
    use_rsa(rsa);
    use_key(ec);
    generate_key(PK_RSA, 256);
    agree(CURVE25519);
    use_psa(rsa);
}
