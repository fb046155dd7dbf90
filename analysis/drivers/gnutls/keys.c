// Every way in for a private key, and what is done with one.
#include "driver.h"

#include <stdio.h>
#include <string.h>

enum { COPY = 2, SIGN_AS_RSA = 1 << 4 };

static int give_passphrase(void *unused, int attempt, const char *url, const char *label,
                           unsigned flags, char *buffer, size_t size) {
    (void)unused, (void)url, (void)label, (void)flags;
    snprintf(buffer, size, PASSPHRASE);
    return -attempt;
}

static void *new_credentials(void) {
    void *credentials = new_object("gnutls_certificate_allocate_credentials");
    // Comparing the key with its certificate costs a signature, and is the same for every form.
    GNU(certificate_set_flags, credentials, 1);
    return credentials;
}

static void import(const char *name, const char *form, int format) {
    struct datum text = read_datum(path_of(name, form));
    void *keys[] = {NEW(x509_privkey), NEW(x509_privkey), NEW(x509_privkey)};
    GNU(x509_privkey_set_pin_function, keys[0], give_passphrase, NULL);
    GNU(x509_privkey_import2, keys[0], &text, format, NULL, 0);
    GNU(x509_privkey_import, keys[1], &text, format);
    GNU(x509_privkey_import_pkcs8, keys[2], &text, format, PASSPHRASE, 0);
    for (size_t i = 0; i < COUNT(keys); i++)
        GNU(x509_privkey_deinit, keys[i]);

    void *credentials = new_credentials();
    GNU(certificate_set_x509_key_file2, credentials, path_of(name, format ? "crt" : "crt-der"),
        path_of(name, form), format, PASSPHRASE, 0);
    GNU(certificate_free_credentials, credentials);
}

static void import_bundles(const char *name) {
    struct datum der = read_datum(path_of(name, "p12"));
    void *bundle = NEW(pkcs12);
    void *key;
    void **chain;
    unsigned length;
    ZERO(GNU(pkcs12_import, bundle, &der, DER, 0));
    ZERO(GNU(pkcs12_simple_parse, bundle, PASSPHRASE, &key, &chain, &length, NULL, NULL, NULL, 1));
    look(chain, length);
    RESULTS(x509_crt_export2, *chain, PEM, out);
    for (int index = 0; index < 2; index++) {
        void *bag = NEW(pkcs12_bag);
        ZERO(GNU(pkcs12_get_bag, bundle, index, bag));
        RESULTS(pkcs12_bag_get_data, bag, 0, out);
    }
    RESULTS(pkcs12_export2, bundle, PEM, out);
    GNU(pkcs12_deinit, bundle);
    ZERO(GNU(certificate_set_x509_simple_pkcs12_file, new_credentials(), path_of(name, "p12-plain"),
             DER, NULL));
}

static void import_numbers(void *key, int algorithm) {
    struct datum n[8] = {0};
    int curve;
    void *copy = NEW(x509_privkey);
    if (!GNU(x509_privkey_export_rsa_raw2, key, n, n + 1, n + 2, n + 3, n + 4, n + 5, n + 6,
             n + 7) &&
        algorithm == RSA)
        GNU(x509_privkey_import_rsa_raw2, copy, n, n + 1, n + 2, n + 3, n + 4, n + 5, n + 6, n + 7);
    else if (!GNU(x509_privkey_export_ecc_raw, key, &curve, n, n + 1, n + 2))
        GNU(x509_privkey_import_ecc_raw, copy, curve, n, n + 1, n + 2);
    else if (!GNU(x509_privkey_export_dsa_raw, key, n, n + 1, n + 2, n + 3, n + 4))
        GNU(x509_privkey_import_dsa_raw, copy, n, n + 1, n + 2, n + 3, n + 4);
    memcpy(out, n, sizeof n);
    look_at_results();
}

static void copy(void *key, const char *name) {
    void *other = NEW(x509_privkey);
    ZERO(GNU(x509_privkey_cpy, other, key));
    void *certificate = NEW(x509_crt);
    struct datum text = read_datum(path_of(name, "crt"));
    struct datum key_text = read_datum(path_of(name, "pem"));
    ZERO(GNU(x509_crt_import, certificate, &text, PEM));
    void *credentials = new_credentials();
    ZERO(GNU(certificate_set_x509_key, credentials, &certificate, 1, key));
    ZERO(GNU(certificate_set_x509_key_mem, credentials, &text, &key_text, PEM));
    ZERO(GNU(certificate_get_x509_key, credentials, 0, &other));
    RESULTS(certificate_get_crt_raw, credentials, 0, 0, out);
}

static void use(void *key, const struct key_type *type) {
    struct datum message = {secret_bytes, 32};
    void *private = NEW(privkey);
    void *public = NEW(pubkey);
    ZERO(GNU(privkey_import_x509, private, key, COPY));
    ZERO(GNU(pubkey_import_privkey, public, private, 0, 0));
    RESULTS(privkey_sign_data, private, type->digest, 0, &message, out);
    if (type->algorithm != RSA)
        RESULTS(privkey_sign_hash, private, type->digest, 0, &message, out);
    struct datum sealed;
    if (type->algorithm == RSA && !GNU(pubkey_encrypt_data, public, 0, &message, &sealed)) {
        look(sealed.data, sealed.size);
        RESULTS(privkey_decrypt_data, private, 0, &sealed, out);
        RESULTS(privkey_sign_hash, private, 0, SIGN_AS_RSA, &message, out);
    }
    GNU(privkey_deinit, private);
}

static void generate(const struct key_type *type) {
    if (type->algorithm == DSA || type->algorithm == RSA_PSS)
        return;
    void *key = NEW(x509_privkey);
    ZERO(GNU(x509_privkey_generate, key, type->algorithm, type->algorithm == RSA ? 512 : type->bits,
             0));
    RESULTS(x509_privkey_export2, key, PEM, out);
}

void run_keys(void) {
    if (!start())
        return;
    for (const struct key_type *type = key_types; type < key_types + key_type_count; type++) {
        const char *name = type->name;
        if (!is_prepared(name, "pem"))
            continue;
        import(name, "pem", PEM);
        import(name, "der", DER);
        import(name, "pkcs8", PEM);
        import(name, "pkcs8-der", DER);
        import(name, "encrypted", PEM);
        import(name, "encrypted-der", DER);
        if (is_prepared(name, "p12"))
            import_bundles(name);

        void *key = NEW(x509_privkey);
        struct datum text;
        ZERO(GNU(load_file, path_of(name, "pem"), &text));
        look(text.data, text.size);
        ZERO(GNU(x509_privkey_import, key, &text, PEM));
        ZERO(GNU(privkey_import_x509_raw, NEW(privkey), &text, PEM, NULL, 0));
        import_numbers(key, type->algorithm);
        copy(key, name);
        use(key, type);
        generate(type);
        read_everything_about(key, type);
    }
    import("rsa", "openssl", PEM);
    read_encodings();
}
