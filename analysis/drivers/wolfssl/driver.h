// A workload that takes wolfSSL through everything that handles a secret.
//
// Keys lie in `connection/`: the one library both faces the peer and decodes the private key anew
// in each handshake, so they all share one domain.
#pragma once

#include "../common/wire.h"

#define SSL(name, ...) as_int(CALL("wolfSSL_" #name, __VA_ARGS__))
#define SSL_POINTER(name, ...) as_pointer(CALL("wolfSSL_" #name, __VA_ARGS__))
// Most of the library is optional. These give 0 for what a build lacks.
#define SSL_TRY(name, ...) as_pointer(TRY("wolfSSL_" #name, __VA_ARGS__))
#define CRYPT(name, ...) as_int(TRY("wc_" #name, __VA_ARGS__))

enum { PEM = 1, DER = 2, LARGEST_FILE = 8192 };

#define PASSPHRASE "throw-away"

extern const char *const key_names[4];
extern void *generator;
extern uint8_t secret_bytes[128];

void start(void);
// A key's forms are "der", "pem", "pkcs8" and "encrypted". Its certificate is "crt".
const char *path_of(const char *name, const char *form);
bool is_prepared(const char *name, const char *form);
int give_passphrase(char *buffer, int size);
void look_at_certificate(void *certificate);

void prepare(void);
void run_keys(void);
void run_tls(void);
