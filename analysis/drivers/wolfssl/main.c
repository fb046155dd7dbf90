#include "driver.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { CERTIFICATE = 0, RSA_PEM = 1, EC_PEM = 6, PKCS8_PEM = 20, ENCRYPTED_PEM = 21 };
enum { EC = 10, RSA = 11, ED25519 = 17, ED448 = 18 };
enum { SHA256_WITH_RSA = 655, PKCS5 = 5, PBES2 = 13, AES_256_CBC = 454 };

const char *const key_names[4] = {"rsa", "ec", "ed25519", "ed448"};
void *generator;
uint8_t secret_bytes[128];

const char *path_of(const char *name, const char *form) {
    static char path[64];
    snprintf(path, sizeof path, "%s/%s.%s", strcmp(form, "crt") ? "connection" : "public", name,
             form);
    return path;
}

bool is_prepared(const char *name, const char *form) {
    return access(path_of(name, form), F_OK) == 0;
}

int give_passphrase(char *buffer, int size) {
    return snprintf(buffer, size, PASSPHRASE);
}

void look_at_certificate(void *certificate) {
    if (!certificate)
        return;
    int size;
    look(certificate, 1);
    look(SSL_TRY(X509_get_der, certificate, &size), 1);
    look(SSL_TRY(X509_get_tbs, certificate, &size), 1);
    look_at_text(SSL_TRY(X509_get_subjectCN, certificate));
    look_at_text(SSL_TRY(X509_get_next_altname, certificate));
    look_at_text(SSL_TRY(X509_NAME_oneline, SSL_TRY(X509_get_subject_name, certificate), NULL, 0));
}

void start(void) {
    read_file("connection/bytes", secret_bytes, sizeof secret_bytes);
    MUST(SSL(Init, 0));
    generator = new_state();
    ZERO(CRYPT(InitRng, generator));
}

static void write_pem(const char *name, const char *form, const void *der, int size, int label) {
    char text[LARGEST_FILE];
    size = size > 0 ? CRYPT(DerToPem, der, size, text, sizeof text, label) : 0;
    if (size > 0)
        write_file(path_of(name, form), text, size);
}

static void write_key(const char *name, uint8_t *der, int size, int label) {
    uint8_t wrapped[LARGEST_FILE];
    uint8_t encrypted[LARGEST_FILE];
    write_file(path_of(name, "der"), der, size);
    write_pem(name, "pem", der, size, label);
    uint32_t room = sizeof wrapped;
    if (label != PKCS8_PEM) {
        int algorithm = 0;
        const uint8_t *curve = NULL;
        uint32_t curve_size = 0;
        CRYPT(GetKeyOID, der, size, &curve, &curve_size, &algorithm, NULL);
        size = CRYPT(CreatePKCS8Key, wrapped, &room, der, size, algorithm, curve, curve_size);
        der = wrapped;
    }
    write_pem(name, "pkcs8", der, size, PKCS8_PEM);
    room = sizeof encrypted;
    uint8_t salt[8] = {1};
    // Too many arguments for CALL.
    int (*encrypt)(const void *, int, ...) = find_symbol("wc_EncryptPKCS8Key");
    if (encrypt && size > 0)
        write_pem(name, "encrypted", encrypted,
                  encrypt(der, size, encrypted, &room, PASSPHRASE, (int)strlen(PASSPHRASE), PKCS5,
                          PBES2, AES_256_CBC, salt, (int)sizeof salt, 2, generator, NULL),
                  ENCRYPTED_PEM);
}

static void write_certificate(const char *name, int type, void *key, void *signer) {
    // A name is one relative name, "localhost", as a common name.
    static const char subject[] = "\x31\x12\x30\x10\x06\x03\x55\x04\x03\x0c\x09localhost";
    uint8_t der[LARGEST_FILE];
    struct {
        int version;
        uint8_t serial[20];
        int serial_size;
        int signature;
    } *request = new_state();
    CRYPT(InitCert, request);
    request->signature = SHA256_WITH_RSA;
    uint8_t *raw_subject = NULL;
    CRYPT(GetSubjectRaw, &raw_subject, request);
    if (raw_subject)
        memcpy(raw_subject, subject, sizeof subject);
    int size = CRYPT(MakeCert_ex, request, der, sizeof der, type, key, generator);
    if (size > 0)
        size = CRYPT(SignCert_ex, size, SHA256_WITH_RSA, der, sizeof der, RSA, signer, generator);
    write_pem(name, "crt", der, size, CERTIFICATE);
}

static void prepare_key(const char *name, int type, int label, void *key, void *signer,
                        const char *encoder) {
    uint8_t der[LARGEST_FILE];
    int size = (int)TRY(encoder, key, der, sizeof der);
    if (size > 0) {
        write_key(name, der, size, label);
        write_certificate(name, type, key, signer);
    }
}

void prepare(void) {
    write_random_file("connection/bytes", sizeof secret_bytes);
    start();
    void *rsa = new_state();
    CRYPT(InitRsaKey, rsa, NULL);
    CRYPT(MakeRsaKey, rsa, 2048, 65537, generator);
    prepare_key("rsa", RSA, RSA_PEM, rsa, rsa, "wc_RsaKeyToDer");
    if (!is_prepared("rsa", "crt"))
        failed("making a key and a certificate, which needs --enable-keygen and --enable-certgen,",
               __FILE__, __LINE__);
    void *key = new_state();
    CRYPT(ecc_init, key);
    CRYPT(ecc_make_key, generator, 32, key);
    prepare_key("ec", EC, EC_PEM, key, rsa, "wc_EccKeyToDer");
    key = new_state();
    CRYPT(ed25519_init, key);
    CRYPT(ed25519_make_key, generator, 32, key);
    prepare_key("ed25519", ED25519, PKCS8_PEM, key, rsa, "wc_Ed25519PrivateKeyToDer");
    key = new_state();
    CRYPT(ed448_init, key);
    CRYPT(ed448_make_key, generator, 57, key);
    prepare_key("ed448", ED448, PKCS8_PEM, key, rsa, "wc_Ed448PrivateKeyToDer");
}

int main(int argc, char **argv) {
    static const struct step steps[] = {{"prepare", prepare}, {"tls", run_tls}, {"keys", run_keys}};
    MUST(load_library("libwolfssl.so.35"));
    return run_step(argc, argv, steps, COUNT(steps));
}
