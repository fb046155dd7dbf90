// Reads and writes private keys in every encoding, through each family of calls.
#include "driver.h"

#include <openssl/decoder.h>
#include <openssl/encoder.h>
#include <openssl/err.h>
#include <openssl/pkcs12.h>
#include <openssl/store.h>
#include <openssl/ui.h>
#include <string.h>

enum { LARGEST_FILE = 8192 };

// Each call closes the file of the call before.
static BIO *open_key(const char *name, const char *extension) {
    static BIO *file;
    BIO_free(file);
    file = MADE(BIO_new_file(secret_path(name, extension), "r"));
    return file;
}

static void read_through_store(const char *path) {
    UI_METHOD *prompt = MADE(UI_UTIL_wrap_read_pem_callback(give_passphrase, 0));
    OSSL_STORE_CTX *store = MADE(OSSL_STORE_open(path, prompt, NULL, NULL, NULL));
    OSSL_STORE_INFO *item;
    while (!OSSL_STORE_eof(store) && (item = OSSL_STORE_load(store))) {
        if (OSSL_STORE_INFO_get_type(item) == OSSL_STORE_INFO_CERT)
            look_at_certificate(OSSL_STORE_INFO_get0_CERT(item));
        OSSL_STORE_INFO_free(item);
    }
    OSSL_STORE_close(store);
    UI_destroy_method(prompt);
}

static void read_through_decoder(BIO *file) {
    EVP_PKEY *key = NULL;
    OSSL_DECODER_CTX *decoder =
        MADE(OSSL_DECODER_CTX_new_for_pkey(&key, NULL, NULL, NULL, EVP_PKEY_KEYPAIR, NULL, NULL));
    MUST(OSSL_DECODER_CTX_set_passphrase(decoder, (void *)passphrase, strlen(passphrase)));
    MUST(OSSL_DECODER_from_bio(decoder, file));
    OSSL_DECODER_CTX_free(decoder);
    EVP_PKEY_free(key);
}

static void read_pem(const char *name, const char *extension, bool every_way) {
    EVP_PKEY_free(
        MADE(PEM_read_bio_PrivateKey(open_key(name, extension), NULL, give_passphrase, NULL)));
    if (!every_way)
        return;
    // With a wrong passphrase, OpenSSL tries again with its older reader.
    EVP_PKEY_free(PEM_read_bio_PrivateKey(open_key(name, extension), NULL, NULL, passphrase + 1));
    ERR_clear_error();
    FILE *file = MADE(fopen(secret_path(name, extension), "r"));
    EVP_PKEY_free(MADE(PEM_read_PrivateKey(file, NULL, NULL, passphrase)));
    fclose(file);
    char text[LARGEST_FILE];
    int size = BIO_read(open_key(name, extension), text, sizeof text);
    BIO *memory = MADE(BIO_new_mem_buf(text, size));
    EVP_PKEY_free(MADE(PEM_read_bio_PrivateKey(memory, NULL, give_passphrase, NULL)));
    BIO_free(memory);
    read_through_store(secret_path(name, extension));
    read_through_decoder(open_key(name, extension));
}

static void read_der(const char *name, const char *extension, int id) {
    EVP_PKEY_free(MADE(d2i_PrivateKey_bio(open_key(name, extension), NULL)));
    unsigned char bytes[LARGEST_FILE];
    int size = BIO_read(open_key(name, extension), bytes, sizeof bytes);
    const unsigned char *next = bytes;
    EVP_PKEY_free(MADE(d2i_PrivateKey(id, NULL, &next, size)));
    read_through_store(secret_path(name, extension));
}

static void look_at_key_info(PKCS8_PRIV_KEY_INFO *info) {
    const unsigned char *bytes;
    int size;
    const X509_ALGOR *algorithm;
    MUST(PKCS8_pkey_get0(NULL, &bytes, &size, &algorithm, info));
    look(bytes, size);
    look_at_algorithm(algorithm);
    EVP_PKEY_free(MADE(EVP_PKCS82PKEY(info)));
    PKCS8_PRIV_KEY_INFO_free(info);
}

static void read_raw_forms(const char *name) {
    static const unsigned flags[] = {PEM_FLAG_EAY_COMPATIBLE, PEM_FLAG_SECURE};
    char *label;
    char *header;
    unsigned char *bytes;
    long size;
    for (size_t i = 0; i < COUNT(flags); i++) {
        MUST(PEM_read_bio_ex(open_key(name, "pem"), &label, &header, &bytes, &size, flags[i]));
        look_and_free(label, 1);
        look_and_free(header, 1);
        look_and_free(bytes, size);
    }
    MUST(PEM_bytes_read_bio(&bytes, &size, &label, PEM_STRING_EVP_PKEY, open_key(name, "pem"), NULL,
                            NULL));
    look_and_free(label, 1);
    look_and_free(bytes, size);
    look_at_key_info(MADE(d2i_PKCS8_PRIV_KEY_INFO_bio(open_key(name, "der"), NULL)));
    X509_SIG *sealed = MADE(PEM_read_bio_PKCS8(open_key(name, "sealed.pem"), NULL, NULL, NULL));
    const ASN1_OCTET_STRING *ciphertext;
    const X509_ALGOR *scheme;
    X509_SIG_get0(sealed, &scheme, &ciphertext);
    look_at_algorithm(scheme);
    look_at_string(ciphertext);
    look_at_key_info(MADE(PKCS8_decrypt(sealed, passphrase, -1)));
    X509_SIG_free(sealed);
    EVP_PKEY_free(
        MADE(d2i_PKCS8PrivateKey_bio(open_key(name, "sealed.der"), NULL, give_passphrase, NULL)));
}

static void read_bundle(const char *name) {
    BIO *file = MADE(BIO_new_file(public_path(name, "p12"), "r"));
    PKCS12 *bundle = MADE(d2i_PKCS12_bio(file, NULL));
    EVP_PKEY *key;
    X509 *certificate;
    MUST(PKCS12_parse(bundle, passphrase, &key, &certificate, NULL));
    look_at_certificate(certificate);
    PKCS12_free(bundle);
    bundle = MADE(PKCS12_create(passphrase, "name", key, certificate, NULL, 0, 0, 2, 2, 0));
    const ASN1_OCTET_STRING *mac;
    PKCS12_get0_mac(&mac, NULL, NULL, NULL, bundle);
    look_at_string(mac);
    PKCS12_free(bundle);
    EVP_PKEY_free(key);
    X509_free(certificate);
    BIO_free(file);
    read_through_store(public_path(name, "p12"));
}

static void write_to(BIO *out, const struct key_type *type, EVP_PKEY *key, bool sealed_too) {
    MUST(PEM_write_bio_PrivateKey(out, key, NULL, NULL, 0, NULL, NULL));
    MUST(PEM_write_bio_PUBKEY(out, key));
    MUST(i2d_PrivateKey_bio(out, key));
    MUST(EVP_PKEY_print_private(out, key, 0, NULL));
    if (type->traditional)
        MUST(PEM_write_bio_PrivateKey_traditional(out, key, EVP_aes_128_cbc(), NULL, 0,
                                                  give_passphrase, NULL));
    if (sealed_too)
        MUST(PEM_write_bio_PKCS8PrivateKey(out, key, EVP_aes_256_cbc(), NULL, 0, give_passphrase,
                                           NULL));
}

static void write_key(const struct key_type *type, EVP_PKEY *key, bool every_way) {
    BIO *out = MADE(BIO_new(BIO_s_null()));
    write_to(out, type, key, every_way || !strcmp(type->algorithm, "DSA"));
    BIO_free(out);
    out = MADE(BIO_new(every_way ? BIO_s_mem() : BIO_s_secmem()));
    write_to(out, type, key, every_way);
    look_at_memory_bio(out);
    BIO_free(out);

    unsigned char *bytes = NULL;
    size_t size = i2d_PrivateKey(key, &bytes);
    look_and_free(bytes, size);
    bytes = NULL;
    size = i2d_PUBKEY(key, &bytes);
    look_and_free(bytes, size);
    OSSL_ENCODER_CTX *encoder =
        MADE(OSSL_ENCODER_CTX_new_for_pkey(key, EVP_PKEY_KEYPAIR, "DER", "PrivateKeyInfo", NULL));
    bytes = NULL;
    MUST(OSSL_ENCODER_to_data(encoder, &bytes, &size));
    look_and_free(bytes, size);
    OSSL_ENCODER_CTX_free(encoder);
    look_at_key_info(MADE(EVP_PKEY2PKCS8(key)));
}

static void use_type_specific_calls(void) {
    RSA *rsa = MADE(PEM_read_bio_RSAPrivateKey(open_key("rsa", "old.pem"), NULL, NULL, NULL));
    unsigned char *bytes = NULL;
    int size = i2d_RSAPrivateKey(rsa, &bytes);
    const unsigned char *next = bytes;
    RSA_free(MADE(d2i_RSAPrivateKey(NULL, &next, size)));
    look_and_free(bytes, size);
    RSA_free(rsa);
    EC_KEY *ec = MADE(PEM_read_bio_ECPrivateKey(open_key("p256", "old.pem"), NULL, NULL, NULL));
    bytes = NULL;
    size = i2d_ECPrivateKey(ec, &bytes);
    next = bytes;
    EC_KEY_free(MADE(d2i_ECPrivateKey(NULL, &next, size)));
    look_and_free(bytes, size);
    size = (int)EC_KEY_priv2buf(ec, &bytes);
    look_and_free(bytes, size);
    EC_KEY_free(ec);
}

void run_key_files(void) {
    for (const struct key_type *type = key_types; type < key_types + key_type_count; type++) {
        const char *name = type->name;
        if (!is_prepared(name))
            continue;
        // Only the innermost step of decoding differs between the types.
        bool every_way = !strcmp(name, "rsa") || !strcmp(name, "p256") || !strcmp(name, "ed25519");
        EVP_PKEY *key = load_key(name);
        read_pem(name, "sealed.pem", every_way);
        if (type->traditional) {
            read_pem(name, "old.pem", every_way);
            read_pem(name, "old-sealed.pem", every_way);
        }
        if (every_way) {
            read_pem(name, "pem", true);
            read_der(name, "der", EVP_PKEY_get_base_id(key));
            if (type->traditional)
                read_der(name, "old.der", EVP_PKEY_get_base_id(key));
            read_raw_forms(name);
            read_bundle(name);
        }
        write_key(type, key, every_way);
        EVP_PKEY_free(key);
    }
    use_type_specific_calls();
}
