#include "driver.h"

#include <stdio.h>
#include <string.h>

void *generator;
uint8_t secret_bytes[128];

static const char *path_of(const char *folder, const char *name) {
    static char path[64];
    snprintf(path, sizeof path, "%s/%s.pem", folder, name);
    return path;
}

static void seed_generator(void) {
    void *entropy = new_state();
    generator = new_state();
    MBED(entropy_init, entropy);
    MBED(ctr_drbg_init, generator);
    ZERO(MBED(ctr_drbg_seed, generator, need_symbol("mbedtls_entropy_func"), entropy, NULL, 0));
}

void start(void) {
    read_file("connection/bytes", secret_bytes, sizeof secret_bytes);
    seed_generator();
}

struct pk *generate_key(int type, int size_or_curve) {
    struct pk *pk = new_state();
    ZERO(MBED(pk_setup, pk, MBED_POINTER(pk_info_from_type, type)));
    ZERO(type == PK_RSA ? MBED(rsa_gen_key, pk->key, RANDOM, size_or_curve, 65537)
                        : MBED(ecp_gen_key, size_or_curve, pk->key, RANDOM));
    return pk;
}

struct pk *load_key(const char *name) {
    struct pk *pk = new_state();
    ZERO(MBED(pk_parse_keyfile, pk, path_of("connection", name), NULL));
    // The key's own structure holds only sizes and pointers.
    look(pk->key, 1);
    return pk;
}

void look_at_certificate(const void *certificate) {
    const struct {
        int owns_buffer;
        struct {
            int tag;
            size_t size;
            const uint8_t *bytes;
        } raw;
    } *start = certificate;
    if (start)
        look(start->raw.bytes, start->raw.size);
}

void *load_certificate(const char *name) {
    void *certificate = new_state();
    ZERO(MBED(x509_crt_parse_file, certificate, path_of("public", name)));
    look_at_certificate(certificate);
    return certificate;
}

static void write_certificate(const char *name, struct pk *key) {
    void *request = new_state();
    void *serial = new_state();
    char text[LARGEST_FILE];
    MBED(x509write_crt_init, request);
    MBED(mpi_init, serial);
    ZERO(MBED(mpi_lset, serial, 1));
    ZERO(MBED(x509write_crt_set_serial, request, serial));
    ZERO(MBED(x509write_crt_set_subject_name, request, "CN=localhost,O=driver"));
    ZERO(MBED(x509write_crt_set_issuer_name, request, "CN=localhost,O=driver"));
    ZERO(MBED(x509write_crt_set_validity, request, "20200101000000", "20991231000000"));
    MBED(x509write_crt_set_subject_key, request, key);
    MBED(x509write_crt_set_issuer_key, request, key);
    MBED(x509write_crt_set_md_alg, request, SHA256);
    ZERO(MBED(x509write_crt_pem, request, text, sizeof text, RANDOM));
    write_file(path_of("public", name), text, strlen(text));
}

static void prepare_key(const char *name, int type, int size_or_curve) {
    char text[LARGEST_FILE];
    struct pk *key = generate_key(type, size_or_curve);
    ZERO(MBED(pk_write_key_pem, key, text, sizeof text));
    write_file(path_of("connection", name), text, strlen(text));
    write_every_form(name, key);
    if (find_symbol("mbedtls_x509write_crt_pem"))
        write_certificate(name, key);
}

static void prepare(void) {
    write_random_file("connection/bytes", sizeof secret_bytes);
    seed_generator();
    prepare_key("rsa", PK_RSA, 2048);
    prepare_key("ec", PK_EC, P256);
}

int main(int argc, char **argv) {
    static const struct step steps[] = {
        {"prepare", prepare}, {"tls", run_tls}, {"keys", run_keys}, {"symmetric", run_symmetric}};
    MUST(load_library("libmbedcrypto.so.7"));
    load_library("libmbedx509.so.1");
    load_library("libmbedtls.so.14");
    return run_step(argc, argv, steps, COUNT(steps));
}
