// A workload that takes Mbed TLS 2.28 through everything that handles a secret.
//
// Keys lie in `connection/`: one allocation site makes the limbs of every number, and the caller's
// own contexts point to them, so they all share one domain.
#pragma once

#include "../common/wire.h"

#define MBED(name, ...) as_int(CALL("mbedtls_" #name, __VA_ARGS__))
#define MBED_POINTER(name, ...) as_pointer(CALL("mbedtls_" #name, __VA_ARGS__))
#define MBED_TRY(name, ...) TRY("mbedtls_" #name, __VA_ARGS__)

// The two arguments by which functions take a generator.
#define RANDOM need_symbol("mbedtls_ctr_drbg_random"), generator

enum { PK_RSA = 1, PK_EC = 2, P256 = 3, CURVE25519 = 9, SHA256 = 6, LARGEST_FILE = 8192 };

struct pk {
    const void *info;
    void *key;
};

extern void *generator;
extern uint8_t secret_bytes[128];

void start(void);
struct pk *generate_key(int type, int size_or_curve);
struct pk *load_key(const char *name);
void *load_certificate(const char *name);
void look_at_certificate(const void *certificate);

void write_every_form(const char *name, struct pk *key);
void run_keys(void);
void run_symmetric(void);
void run_tls(void);
