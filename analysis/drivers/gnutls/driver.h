// A workload that takes GnuTLS and Nettle through everything that handles a secret.
//
// Keys lie in `connection/`: the one library both faces the peer and holds the private keys, so
// they all share one domain.
#pragma once

#include "../common/wire.h"

#define GNU(name, ...) as_int(CALL("gnutls_" #name, __VA_ARGS__))
#define GNU_POINTER(name, ...) as_pointer(CALL("gnutls_" #name, __VA_ARGS__))
// Gives 0, which is success, for what a build lacks.
#define GNU_TRY(name, ...) as_int(TRY("gnutls_" #name, __VA_ARGS__))
// An object from the function `gnutls_NAME_init`.
#define NEW(name) new_object("gnutls_" #name "_init")

struct datum {
    uint8_t *data;
    unsigned size;
};

// Makes a call that may leave results in `out[0]` to `out[7]`, and reads them as a program would.
#define RESULTS(name, ...) (GNU_TRY(name, __VA_ARGS__), look_at_results())
extern struct datum out[8];
void look_at_results(void);

enum { DER, PEM, SHA256 = 6, PLAIN = 1, LARGEST_FILE = 8192 };
enum { RSA = 1, DSA = 2, ECDSA = 4, RSA_PSS = 6, ED25519 = 7, GOST = 9, ED448 = 12 };

#define PASSPHRASE "throw-away"

struct key_type {
    const char *name;
    int algorithm;
    unsigned bits;
    int digest;
};

extern const struct key_type key_types[];
extern const size_t key_type_count;
extern uint8_t secret_bytes[128];

// False if GnuTLS is not among the libraries.
bool start(void);
void *new_object(const char *function);
// A key's forms are "der", "pem", "pkcs8", "pkcs8-der", "encrypted", "encrypted-der", "openssl",
// "p12" and "p12-plain". Its certificate is "crt", or "crt-der".
const char *path_of(const char *name, const char *form);
bool is_prepared(const char *name, const char *form);
// In the driver's own memory.
struct datum read_datum(const char *path);

void prepare(void);
void run_keys(void);
void run_symmetric(void);
void run_tls(void);
void run_nettle(void);
void read_everything_about(void *key, const struct key_type *type);
void read_encodings(void);
void look_at_connection(void *session, bool is_server);
