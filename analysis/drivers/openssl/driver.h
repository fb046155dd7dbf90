// A workload that takes OpenSSL 3 through everything that handles a secret.
#pragma once

#define OPENSSL_SUPPRESS_DEPRECATED

#include <openssl/evp.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include "../common/common.h"

struct key_type {
    const char *name;
    const char *algorithm;
    const char *parameter; // A group's name or a size, if the algorithm takes one.
    const char *digest;    // For signing; NULL if the algorithm has its own or cannot sign.
    bool signs;
    bool traditional; // Has an encoding older than PKCS#8.
};

extern const struct key_type key_types[];
extern const size_t key_type_count;

// False if the library was built without this type.
bool is_prepared(const char *name);
const char *secret_path(const char *name, const char *extension);
const char *public_path(const char *name, const char *extension);
EVP_PKEY *load_key(const char *name);
X509 *load_certificate(const char *name);
EVP_PKEY *generate_key(const struct key_type *type);
X509 *make_certificate(EVP_PKEY *key, EVP_PKEY *signer, const char *digest);

// Both come from files, and so are tagged. A symmetric key that a program supplies takes the same
// paths as those of TLS records do, so it counts as a connection secret.
#define SYMMETRIC_KEY_PATH "connection/bytes.bin"
extern unsigned char secret_bytes[256];
extern char passphrase[41];
int give_passphrase(char *buffer, int size, int writing, void *unused);

void look_at_string(const ASN1_STRING *string);
void look_at_algorithm(const X509_ALGOR *algorithm);
void look_at_memory_bio(BIO *bio);
void look_at_certificate(X509 *certificate);
void look_and_free(void *bytes, size_t size);

void prepare(void);
void run_tls(void);
void run_key_files(void);
void run_key_operations(void);
void run_symmetric(void);
void run_containers(void);
