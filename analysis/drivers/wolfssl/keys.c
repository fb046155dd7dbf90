// Every way in for a private key, and the objects of the interface that follows OpenSSL's.
//
// Keys and certificates get their buffers from one site, so a key is protected only under the very
// calls that are made here.
#include "driver.h"

#include <stdio.h>
#include <string.h>

enum { EVP_RSA = 16, EVP_EC = 18, EC_KEY_HEADER = 24 };

static uint8_t bytes[LARGEST_FILE];
static uint8_t output[LARGEST_FILE];
static const uint8_t message[32] = {1};

static void *context;
static void *connection;

static void load_natively(const char *path, int size, int format) {
    SSL(CTX_use_PrivateKey_file, context, path, format);
    SSL(CTX_use_PrivateKey_buffer, context, bytes, size, format);
    SSL_TRY(CTX_use_RSAPrivateKey_file, context, path, format);
    SSL_TRY(use_PrivateKey_file, connection, path, format);
    SSL_TRY(use_PrivateKey_buffer, connection, bytes, size, format);
    SSL_TRY(use_RSAPrivateKey_file, connection, path, format);
}

static void use_object(void *key) {
    if (!key)
        return;
    look(key, 1);
    SSL_TRY(CTX_use_PrivateKey, context, key);
    SSL_TRY(use_PrivateKey, connection, key);
    SSL_TRY(EVP_PKEY_free, key);
}

static void *open_key(const char *path) {
    return MADE(SSL_POINTER(BIO_new_file, path, "r"));
}

static void load_pem_objects(const char *path, int size, bool is_rsa) {
    use_object(SSL_TRY(PEM_read_bio_PrivateKey, open_key(path), NULL, NULL, PASSPHRASE));
    void *memory = SSL_POINTER(BIO_new_mem_buf, bytes, size);
    void *text = NULL;
    SSL_TRY(BIO_get_mem_data, memory, &text);
    look(text, 1);
    use_object(SSL_TRY(PEM_read_bio_PrivateKey, memory, NULL, NULL, PASSPHRASE));
    FILE *file = MADE(fopen(path, "r"));
    use_object(SSL_TRY(PEM_read_PrivateKey, file, NULL, NULL, PASSPHRASE));
    rewind(file);
    if (is_rsa) {
        look(SSL_TRY(PEM_read_RSAPrivateKey, file, NULL, NULL, PASSPHRASE), 1);
        SSL_TRY(CTX_use_RSAPrivateKey, context,
                SSL_TRY(PEM_read_bio_RSAPrivateKey, open_key(path), NULL, NULL, PASSPHRASE));
    } else {
        look(SSL_TRY(PEM_read_bio_ECPrivateKey, open_key(path), NULL, NULL, PASSPHRASE), 1);
    }
    fclose(file);
}

static void load_der_objects(const char *path, int size, bool is_rsa) {
    int type = is_rsa ? EVP_RSA : EVP_EC;
    const uint8_t *next[] = {bytes, bytes, bytes, bytes};
    use_object(SSL_TRY(d2i_PrivateKey, type, NULL, &next[0], size));
    use_object(SSL_TRY(d2i_AutoPrivateKey, NULL, &next[1], size));
    use_object(SSL_TRY(d2i_PrivateKey_EVP, NULL, &next[2], size));
    use_object(SSL_TRY(d2i_PrivateKey_bio, open_key(path), NULL));
    TRY(is_rsa ? "wolfSSL_d2i_RSAPrivateKey" : "wolfSSL_d2i_ECPrivateKey", NULL, &next[3], size);
    SSL_TRY(CTX_use_PrivateKey_ASN1, type, context, bytes, size);
    SSL_TRY(use_PrivateKey_ASN1, type, connection, bytes, size);
    SSL_TRY(use_RSAPrivateKey_ASN1, connection, bytes, size);
}

static void load(const char *name, const char *form, bool as_objects) {
    if (!is_prepared(name, form))
        return;
    const char *path = path_of(name, form);
    int size = (int)read_file(path, bytes, sizeof bytes);
    bool is_der = !strcmp(form, "der");
    load_natively(path, size, is_der ? DER : PEM);
    if (as_objects)
        (is_der ? load_der_objects : load_pem_objects)(path, size, !strcmp(name, "rsa"));
    if (is_der)
        return;
    CRYPT(KeyPemToDer, bytes, size, output, sizeof output, PASSPHRASE);
    const uint8_t **decoded = NULL;
    CRYPT(PemToDer, bytes, size, 1, &decoded, NULL, NULL, NULL);
    look(decoded, 1);
}

static void look_at_memory(void *memory) {
    void *text = NULL;
    SSL_TRY(BIO_get_mem_data, memory, &text);
    look(text, 1);
}

static void sign_and_export(const char *name) {
    void *key = SSL_TRY(PEM_read_bio_PrivateKey, open_key(path_of(name, "pem")), NULL, NULL, NULL);
    if (!key)
        return;
    void *digest = SSL_POINTER(EVP_MD_CTX_new, 0);
    size_t size = sizeof output;
    SSL(EVP_DigestSignInit, digest, NULL, SSL_POINTER(EVP_sha256, 0), NULL, key);
    SSL(EVP_DigestSignUpdate, digest, message, sizeof message);
    SSL(EVP_DigestSignFinal, digest, output, &size);

    uint8_t *encoded = NULL;
    SSL_TRY(i2d_PrivateKey, key, &encoded);
    look(encoded, 1);
    encoded = NULL;
    SSL_TRY(i2d_PUBKEY, key, &encoded);
    look(encoded, 1);
    void *memory = SSL_POINTER(BIO_new, SSL_POINTER(BIO_s_mem, 0));
    SSL_TRY(PEM_write_bio_PrivateKey, memory, key, NULL, NULL, 0, NULL, NULL);
    look_at_memory(memory);
    SSL_TRY(PEM_write_bio_PUBKEY, memory, key);
    look_at_memory(memory);

    void *certificate = SSL_TRY(X509_load_certificate_file, path_of(name, "crt"), PEM);
    look_at_certificate(certificate);
    void *bundle =
        SSL_TRY(PKCS12_create, PASSPHRASE, NULL, key, certificate, NULL, -1, -1, 2, 2, 0);
    if (bundle && SSL(PKCS12_parse, bundle, PASSPHRASE, &key, &certificate, NULL) == 1) {
        look_at_certificate(certificate);
        use_object(key);
    }
}

static void use_symmetric_objects(void) {
    int size;
    void *cipher = SSL_POINTER(EVP_CIPHER_CTX_new, 0);
    SSL(EVP_CipherInit, cipher, SSL_TRY(EVP_aes_256_gcm, 0), secret_bytes, message, 1);
    SSL(EVP_CipherUpdate, cipher, output, &size, message, sizeof message);
    SSL(EVP_CipherFinal, cipher, output, &size);
    void *mac = SSL_POINTER(HMAC_CTX_new, 0);
    SSL(HMAC_Init_ex, mac, secret_bytes, 32, SSL_POINTER(EVP_sha256, 0), NULL);
    SSL(HMAC_Final, mac, output, &size);
    SSL(RAND_bytes, output, 32);
    void *number = SSL_POINTER(BN_bin2bn, secret_bytes, 32, NULL);
    look(number, 1);
    look_at_text(SSL_TRY(BN_bn2hex, number));
    look_at_text(SSL_TRY(BN_bn2dec, number));
}

static void use_native_objects(void) {
    void *other = as_pointer(TRY("wc_rng_new", NULL, 0, NULL));
    CRYPT(RNG_GenerateBlock, other, output, 32);
    look(as_pointer(TRY("wc_ecc_new_point", 0)), 1);
    void *key = as_pointer(TRY("wc_ecc_key_new", NULL));
    if (key && !CRYPT(ecc_make_key, generator, 32, key))
        look_at_field(key, EC_KEY_HEADER);
}

void run_keys(void) {
    static const char *const forms[] = {"der", "pem", "pkcs8", "encrypted"};
    start();
    context = MADE(SSL_POINTER(CTX_new, as_pointer(CALL("wolfSSLv23_client_method", 0))));
    SSL_TRY(CTX_set_default_passwd_cb, context, give_passphrase);
    connection = MADE(SSL_POINTER(new, context));
    bool has_objects = find_symbol("wolfSSL_EVP_DigestSignInit");
    for (size_t key = 0; key < COUNT(key_names); key++)
        for (size_t form = 0; form < COUNT(forms); form++)
            load(key_names[key], forms[form], has_objects && key < 2);
    use_native_objects();
    if (has_objects) {
        sign_and_export("rsa");
        sign_and_export("ec");
        use_symmetric_objects();
    }
}
