// A workload that takes libgcrypt through everything that handles a secret.
#pragma once

#include "../common/common.h"

// Handles, numbers and S-expressions are all opaque pointers.
#define NEW(...) MADE((void *)CALL(__VA_ARGS__))

// Random, and the second one made of letters.
extern unsigned char secret_bytes[256];
extern char passphrase[41];

enum control {
    FINALIZE = 5,
    TEST_ALGORITHM = 8,
    USE_SECURE_RANDOM_POOL = 30,
    DISABLE_SECURE_MEMORY = 37,
    INITIALIZATION_FINISHED = 38,
    ENABLE_QUICK_RANDOM = 44,
    DISABLE_PROCESSOR_FEATURE = 63,
    SET_PREFERRED_GENERATOR = 65,
};

enum format { STANDARD = 1, PGP, SSH, HEX, UNSIGNED, OPAQUE = 8 };

void look_and_free(void *bytes);
// Takes NULL, and an expression that a program could have read.
void look_and_release(void *expression);
// Reads the bytes of an opaque number.
void look_and_release_number(void *number);

void run_symmetric(void);
void run_numbers(void);
void prepare_keys(void);
void run_keys(void);
