// What the programs for each library share. They are the cases by which Cipherfix and CipherGuard
// were measured, and `tests/support/mask_requests.py` writes their input.
#pragma once

#include <stddef.h>

struct bytes {
    unsigned char *data;
    size_t size;
};

struct request {
    struct bytes key;      // Secret.
    struct bytes text;     // Secret: what is encrypted, hashed or decoded.
    struct bytes input;    // Public: a nonce, a peer's key, or what is signed.
    unsigned char *output; // Room for as much ciphertext as there is text.
};

// Only `apply` is timed. A case without `load` sets its key up each time.
struct operation {
    const char *name;
    void (*apply)(const struct request *request, void *loaded);
    void *(*load)(struct bytes key);
    void (*unload)(void *loaded);
};

// Each library's, up to one without a name.
extern const struct operation operations[];

void answer(const void *bytes, size_t size);
void *allocated(void *object);
void require(int holds, const char *what);

#define REQUIRE(condition) require(condition, #condition)
