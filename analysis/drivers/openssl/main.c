// Run as `driver prepare` in an empty folder, untraced; then as `driver WORKLOAD` under the tracer.
#include "driver.h"

#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <string.h>
#include <unistd.h>

unsigned char secret_bytes[256];
char passphrase[41];

static const char *path_in(const char *folder, const char *name, const char *extension) {
    static char path[128];
    snprintf(path, sizeof path, "%s/%s.%s", folder, name, extension);
    return path;
}

const char *secret_path(const char *name, const char *extension) {
    return path_in("secret", name, extension);
}

const char *public_path(const char *name, const char *extension) {
    return path_in("public", name, extension);
}

bool is_prepared(const char *name) {
    return access(secret_path(name, "pem"), F_OK) == 0;
}

int give_passphrase(char *buffer, int size, int writing, void *unused) {
    (void)writing, (void)unused;
    MUST(size >= (int)sizeof passphrase);
    memcpy(buffer, passphrase, sizeof passphrase);
    return sizeof passphrase - 1;
}

EVP_PKEY *load_key(const char *name) {
    BIO *file = MADE(BIO_new_file(secret_path(name, "pem"), "r"));
    EVP_PKEY *key = MADE(PEM_read_bio_PrivateKey(file, NULL, NULL, NULL));
    BIO_free(file);
    return key;
}

X509 *load_certificate(const char *name) {
    BIO *file = MADE(BIO_new_file(public_path(name, "crt"), "r"));
    X509 *certificate = MADE(PEM_read_bio_X509_AUX(file, NULL, NULL, NULL));
    BIO_free(file);
    look_at_certificate(certificate);
    return certificate;
}

void look_and_free(void *bytes, size_t size) {
    look(MADE(bytes), size);
    OPENSSL_free(bytes);
}

void look_at_string(const ASN1_STRING *string) {
    if (string) {
        look(string, sizeof *string);
        look(ASN1_STRING_get0_data(string), ASN1_STRING_length(string));
    }
}

void look_at_memory_bio(BIO *bio) {
    BUF_MEM *buffer = NULL;
    BIO_get_mem_ptr(bio, &buffer);
    look(buffer->data, buffer->length);
}

void look_at_algorithm(const X509_ALGOR *algorithm) {
    look(OBJ_get0_data(algorithm->algorithm), OBJ_length(algorithm->algorithm));
    if (algorithm->parameter && algorithm->parameter->type == V_ASN1_SEQUENCE)
        look_at_string(algorithm->parameter->value.sequence);
}

void look_at_certificate(X509 *certificate) {
    const ASN1_BIT_STRING *signature;
    const X509_ALGOR *algorithm;
    X509_get0_signature(&signature, &algorithm, certificate);
    look_at_string(signature);
    look_at_algorithm(algorithm);
    look_at_algorithm(X509_get0_tbs_sigalg(certificate));
    X509_ALGOR *key_algorithm;
    MUST(X509_PUBKEY_get0_param(NULL, NULL, NULL, &key_algorithm,
                                X509_get_X509_PUBKEY(certificate)));
    look_at_algorithm(key_algorithm);
    look(X509_alias_get0(certificate, NULL), 1);
    look(X509_keyid_get0(certificate, NULL), 1);
    look_at_string(X509_get0_serialNumber(certificate));
    look_at_string(X509_get0_notAfter(certificate));
    look_at_string(X509_get0_pubkey_bitstr(certificate));
    X509_NAME *name = X509_get_subject_name(certificate);
    look_at_string(X509_NAME_ENTRY_get_data(X509_NAME_get_entry(name, 0)));
    const unsigned char *encoded_name;
    size_t size;
    MUST(X509_NAME_get0_der(name, &encoded_name, &size));
    look(encoded_name, size);
    for (int i = 0; i < X509_get_ext_count(certificate); i++)
        look_at_string(X509_EXTENSION_get_data(X509_get_ext(certificate, i)));
    GENERAL_NAMES *names = X509_get_ext_d2i(certificate, NID_subject_alt_name, NULL, NULL);
    if (names)
        look_at_string(sk_GENERAL_NAME_value(names, 0)->d.dNSName);
    GENERAL_NAMES_free(names);
}

static void read_secret(const char *path, void *bytes, size_t size) {
    FILE *file = MADE(fopen(path, "r"));
    MUST(fread(bytes, size, 1, file));
    fclose(file);
}

void explain_failure(void) {
    ERR_print_errors_fp(stderr);
}

int main(int argc, char **argv) {
    static const struct step steps[] = {
        {"prepare", prepare},         {"tls", run_tls},
        {"key-files", run_key_files}, {"key-operations", run_key_operations},
        {"symmetric", run_symmetric}, {"containers", run_containers},
    };
    if (argc == 2 && strcmp(argv[1], "prepare") != 0) {
        read_secret(SYMMETRIC_KEY_PATH, secret_bytes, sizeof secret_bytes);
        read_secret(secret_path("passphrase", "bin"), passphrase, sizeof passphrase - 1);
    }
    return run_step(argc, argv, steps, COUNT(steps));
}
