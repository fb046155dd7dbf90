// Makes the throw-away keys and certificates that the traced workloads read.
#include "driver.h"

#include <openssl/pkcs12.h>
#include <openssl/rand.h>
#include <openssl/x509v3.h>
#include <string.h>
#include <sys/stat.h>

const struct key_type key_types[] = {
    {"rsa", "RSA", "2048", "SHA256", true, true},
    {"rsa-pss", "RSA-PSS", "1024", "SHA256", true, false},
    {"dsa", "DSA", "1024", "SHA256", true, true},
    {"dh", "DH", "ffdhe2048", NULL, false, false},
    {"p256", "EC", "P-256", "SHA256", true, true},
    {"p224", "EC", "P-224", "SHA224", true, true},
    {"p384", "EC", "P-384", "SHA384", true, true},
    {"p521", "EC", "P-521", "SHA512", true, true},
    {"k163", "EC", "K-163", "SHA256", true, true},
    {"sm2", "SM2", NULL, "SM3", true, false},
    {"ed25519", "ED25519", NULL, NULL, true, false},
    {"ed448", "ED448", NULL, NULL, true, false},
    {"x25519", "X25519", NULL, NULL, false, false},
    {"x448", "X448", NULL, NULL, false, false},
};
const size_t key_type_count = COUNT(key_types);

// Few enough to trace quickly; the count changes no path.
enum { ITERATIONS = 4 };

static EVP_PKEY_CTX *dsa_parameters(EVP_PKEY_CTX *context, const char *bits) {
    EVP_PKEY *parameters = is_prepared("dsa") ? load_key("dsa") : NULL;
    if (!parameters) {
        MUST(EVP_PKEY_paramgen_init(context));
        MUST(EVP_PKEY_CTX_ctrl_str(context, "dsa_paramgen_bits", bits));
        MUST(EVP_PKEY_paramgen(context, &parameters));
    }
    EVP_PKEY_CTX_free(context);
    context = MADE(EVP_PKEY_CTX_new(parameters, NULL));
    EVP_PKEY_free(parameters);
    return context;
}

EVP_PKEY *generate_key(const struct key_type *type) {
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_name(NULL, type->algorithm, NULL);
    if (!context)
        return NULL;
    bool is_dsa = !strcmp(type->algorithm, "DSA");
    if (is_dsa)
        context = dsa_parameters(context, type->parameter);
    MUST(EVP_PKEY_keygen_init(context));
    if (!strncmp(type->algorithm, "RSA", 3))
        MUST(EVP_PKEY_CTX_ctrl_str(context, "rsa_keygen_bits", type->parameter));
    else if (type->parameter && !is_dsa)
        MUST(EVP_PKEY_CTX_set_group_name(context, type->parameter));
    EVP_PKEY *key = NULL;
    EVP_PKEY_keygen(context, &key);
    EVP_PKEY_CTX_free(context);
    return key;
}

X509 *make_certificate(EVP_PKEY *key, EVP_PKEY *signer, const char *digest) {
    X509 *certificate = MADE(X509_new());
    X509_NAME *name = X509_get_subject_name(certificate);
    MUST(X509_set_version(certificate, X509_VERSION_3));
    MUST(ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1));
    MUST(
        X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, (const void *)"localhost", -1, -1, 0));
    MUST(X509_set_issuer_name(certificate, name));
    MADE(X509_gmtime_adj(X509_getm_notBefore(certificate), 0));
    MADE(X509_time_adj_ex(X509_getm_notAfter(certificate), 1, 0, NULL));
    MUST(X509_set_pubkey(certificate, key));
    X509_EXTENSION *names =
        MADE(X509V3_EXT_conf_nid(NULL, NULL, NID_subject_alt_name, "DNS:localhost"));
    MUST(X509_add_ext(certificate, names, -1));
    X509_EXTENSION_free(names);
    MUST(X509_sign(certificate, signer, digest ? EVP_get_digestbyname(digest) : NULL));
    return certificate;
}

// Each call closes the file of the call before.
static BIO *create(const char *path) {
    static BIO *file;
    BIO_free(file);
    file = path ? MADE(BIO_new_file(path, "w")) : NULL;
    return file;
}

static void write_key(const struct key_type *type, EVP_PKEY *key) {
    const char *name = type->name;
    MUST(
        PEM_write_bio_PrivateKey(create(secret_path(name, "pem")), key, NULL, NULL, 0, NULL, NULL));
    MUST(i2d_PKCS8PrivateKeyInfo_bio(create(secret_path(name, "der")), key));
    PKCS8_PRIV_KEY_INFO *info = MADE(EVP_PKEY2PKCS8(key));
    X509_SIG *sealed =
        MADE(PKCS8_encrypt(-1, EVP_aes_256_cbc(), passphrase, -1, NULL, 0, ITERATIONS, info));
    MUST(PEM_write_bio_PKCS8(create(secret_path(name, "sealed.pem")), sealed));
    MUST(i2d_PKCS8_bio(create(secret_path(name, "sealed.der")), sealed));
    X509_SIG_free(sealed);
    PKCS8_PRIV_KEY_INFO_free(info);
    if (type->traditional) {
        MUST(i2d_PrivateKey_bio(create(secret_path(name, "old.der")), key));
        MUST(PEM_write_bio_PrivateKey_traditional(create(secret_path(name, "old.pem")), key, NULL,
                                                  NULL, 0, NULL, NULL));
        MUST(PEM_write_bio_PrivateKey_traditional(create(secret_path(name, "old-sealed.pem")), key,
                                                  EVP_aes_128_cbc(), NULL, 0, give_passphrase,
                                                  NULL));
    }
    MUST(PEM_write_bio_PUBKEY(create(public_path(name, "pub")), key));
}

static void write_certificate(const struct key_type *type, EVP_PKEY *key) {
    X509 *certificate = make_certificate(key, key, type->digest);
    MUST(PEM_write_bio_X509(create(public_path(type->name, "crt")), certificate));
    PKCS12 *bundle = MADE(
        // An encrypted certificate would count as a secret that was derived from the passphrase.
        PKCS12_create(passphrase, "name", key, certificate, NULL, 0, -1, ITERATIONS, ITERATIONS,
                      0));
    MUST(i2d_PKCS12_bio(create(public_path(type->name, "p12")), bundle));
    PKCS12_free(bundle);
    X509_free(certificate);
}

void prepare(void) {
    MUST(mkdir("secret", S_IRWXU) == 0 && mkdir("public", S_IRWXU) == 0);
    MUST(mkdir("connection", S_IRWXU) == 0);
    MUST(RAND_bytes(secret_bytes, sizeof secret_bytes));
    MUST(BIO_write(create(SYMMETRIC_KEY_PATH), secret_bytes, sizeof secret_bytes));
    for (size_t i = 0; i < sizeof passphrase - 1; i++)
        passphrase[i] = (char)('a' + secret_bytes[i] % 26);
    MUST(BIO_puts(create(secret_path("passphrase", "bin")), passphrase));
    for (const struct key_type *type = key_types; type < key_types + key_type_count; type++) {
        EVP_PKEY *key = generate_key(type);
        if (!key)
            continue;
        write_key(type, key);
        if (type->signs)
            write_certificate(type, key);
        EVP_PKEY_free(key);
    }
    create(NULL);
}
