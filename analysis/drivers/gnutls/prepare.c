// Makes a key of each type, in each of the forms that GnuTLS reads, and a certificate for it.
#include "driver.h"

#include <stdio.h>
#include <string.h>

#define CURVE(number) (1U << 31 | (number))

enum { SHA1 = 3, SHA384 = 7, SHA512 = 8, STREEBOG_256 = 16, SHAKE_256 = 210 };
enum { AES_128_CBC = 4, BLOCK = 16, ITERATIONS = 2 };
enum { ENCRYPTED_KEY_BAG = 1, KEY_BAG = 2, CERTIFICATE_BAG = 3, DNS_NAME = 1 };

const struct key_type key_types[] = {
    {"rsa", RSA, 1024, SHA256},        {"rsa-pss", RSA_PSS, 1024, SHA256},
    {"p256", ECDSA, CURVE(2), SHA256}, {"ed25519", ED25519, 256, SHA512},
    {"ed448", ED448, 456, SHAKE_256},  {"dsa", DSA, 1024, SHA1},
    {"gost", GOST, 256, STREEBOG_256},
};
const size_t key_type_count = COUNT(key_types);

static void write_datum(const char *name, const char *form, struct datum datum) {
    write_file(path_of(name, form), datum.data, datum.size);
}

// GnuTLS would derive the key with 600,000 iterations, which is too slow to trace.
static struct datum encrypt_key(struct datum plain) {
    // An EncryptedPrivateKeyInfo: PBES2 with PBKDF2-SHA1 and AES-128-CBC. Both lengths are zero.
    static const char header[] =
        "\x30\x82\0\0\x30\x48\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x05\x0d\x30\x3b"
        "\x30\x1a\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x05\x0c\x30\x0d\x04\x08saltsalt\x02\x01\x02"
        "\x30\x1d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x01\x02\x04\x10initialvectorxyz"
        "\x04\x82\0";
    static uint8_t der[LARGEST_FILE];
    uint8_t *body = der + sizeof header;
    unsigned padding = BLOCK - plain.size % BLOCK;
    unsigned size = plain.size + padding;
    memcpy(der, header, sizeof header);
    memcpy(body, plain.data, plain.size);
    memset(body + plain.size, (int)padding, padding);
    unsigned outer = sizeof header - 4 + size;
    der[2] = outer >> 8, der[3] = outer, body[-2] = size >> 8, body[-1] = size;

    uint8_t key[BLOCK];
    void *cipher;
    ZERO(GNU(pbkdf2, SHA1, (&(struct datum){(uint8_t *)PASSPHRASE, strlen(PASSPHRASE)}),
             (&(struct datum){(uint8_t *)"saltsalt", 8}), ITERATIONS, key, sizeof key));
    ZERO(GNU(cipher_init, &cipher, AES_128_CBC, (&(struct datum){key, BLOCK}),
             (&(struct datum){(uint8_t *)"initialvectorxyz", BLOCK})));
    ZERO(GNU(cipher_encrypt, cipher, body, size));
    return (struct datum){der, outer + 4};
}

static void write_bundle(const char *name, const char *form, int kind, struct datum key) {
    struct datum certificate = read_datum(path_of(name, "crt-der"));
    void *bundle = NEW(pkcs12);
    void *bags[] = {NEW(pkcs12_bag), NEW(pkcs12_bag)};
    ZERO(GNU(pkcs12_bag_set_data, bags[0], CERTIFICATE_BAG, &certificate));
    ZERO(GNU(pkcs12_bag_set_data, bags[1], kind, &key));
    ZERO(GNU(pkcs12_set_bag, bundle, bags[0]));
    ZERO(GNU(pkcs12_set_bag, bundle, bags[1]));
    ZERO(GNU(pkcs12_generate_mac, bundle, PASSPHRASE));
    ZERO(GNU(pkcs12_export2, bundle, DER, out));
    write_datum(name, form, *out);
}

// OpenSSL's older encryption. The body is not really encrypted, so it decodes and then fails.
static void write_openssl_form(const char *name, struct datum plain) {
    char text[LARGEST_FILE];
    plain.size -= plain.size % BLOCK;
    ZERO(GNU(base64_encode2, &plain, out));
    int size = snprintf(text, sizeof text,
                        "-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\n"
                        "DEK-Info: AES-128-CBC,%032d\n\n%s\n-----END RSA PRIVATE KEY-----\n",
                        0, out->data);
    write_file(path_of(name, "openssl"), text, size);
}

static void write_key(const struct key_type *type, void *key) {
    const char *name = type->name;
    ZERO(GNU(x509_privkey_export2_pkcs8, key, PEM, NULL, PLAIN, out));
    write_datum(name, "pkcs8", *out);
    // Only the older types have a PEM form of their own.
    if (type->algorithm <= ECDSA)
        ZERO(GNU(x509_privkey_export2, key, PEM, out));
    write_datum(name, "pem", *out);
    ZERO(GNU(x509_privkey_export2, key, DER, out));
    write_datum(name, "der", *out);
    struct datum plain;
    ZERO(GNU(x509_privkey_export2_pkcs8, key, DER, NULL, PLAIN, &plain));
    write_datum(name, "pkcs8-der", plain);
    struct datum encrypted = encrypt_key(plain);
    write_datum(name, "encrypted-der", encrypted);
    ZERO(GNU(pem_base64_encode2, "ENCRYPTED PRIVATE KEY", &encrypted, out));
    write_datum(name, "encrypted", *out);
    // A bundle's MAC is slow to make. One key of numbers and one of bytes take every path.
    if (!strcmp(name, "rsa") || !strcmp(name, "ed25519")) {
        write_bundle(name, "p12", ENCRYPTED_KEY_BAG, encrypted);
        write_bundle(name, "p12-plain", KEY_BAG, plain);
    }
    write_openssl_form(name, plain);
}

static void write_certificate(const struct key_type *type, void *key) {
    void *certificate = NEW(x509_crt);
    ZERO(GNU(x509_crt_set_version, certificate, 3));
    ZERO(GNU(x509_crt_set_serial, certificate, "\1", 1));
    ZERO(GNU(x509_crt_set_dn, certificate, "CN=localhost", NULL));
    ZERO(GNU(x509_crt_set_subject_alt_name, certificate, DNS_NAME, "localhost", 9, 0));
    ZERO(GNU(x509_crt_set_activation_time, certificate, 1));
    ZERO(GNU(x509_crt_set_expiration_time, certificate, -1));
    ZERO(GNU(x509_crt_set_key, certificate, key));
    ZERO(GNU(x509_crt_sign2, certificate, certificate, key, type->digest, 0));
    ZERO(GNU(x509_crt_export2, certificate, PEM, out));
    write_datum(type->name, "crt", *out);
    ZERO(GNU(x509_crt_export2, certificate, DER, out));
    write_datum(type->name, "crt-der", *out);
}

void prepare(void) {
    write_random_file("connection/bytes", sizeof secret_bytes);
    if (!start())
        return;
    for (const struct key_type *type = key_types; type < key_types + key_type_count; type++) {
        void *key = NEW(x509_privkey);
        if (GNU(x509_privkey_generate, key, type->algorithm, type->bits, 0))
            continue;
        write_certificate(type, key);
        write_key(type, key);
    }
    char line[LARGEST_FILE];
    ZERO(GNU(hex_encode2, (&(struct datum){secret_bytes, 32}), out));
    write_file("connection/psk", line, snprintf(line, sizeof line, "client:%s\n", out->data));
}
