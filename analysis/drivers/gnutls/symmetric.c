// Every cipher and MAC, in each of the implementations among which GnuTLS picks by the processor.
// Each has an allocation site of its own, and an output may run on another machine.
#include "driver.h"

#include <stdlib.h>

enum { SIZE = 64, RANDOM_LEVELS = 3 };

static const uint8_t message[SIZE];
static uint8_t output[4 * SIZE];

static void use_cipher(int cipher) {
    struct datum key = {secret_bytes, GNU(cipher_get_key_size, cipher)};
    struct datum iv = {(uint8_t *)message, GNU(cipher_get_iv_size, cipher)};
    void *handle;
    if (!GNU(cipher_init, &handle, cipher, &key, &iv)) {
        GNU(cipher_encrypt2, handle, message, SIZE, output, sizeof output);
        GNU(cipher_deinit, handle);
    }
    size_t size = sizeof output;
    if (!GNU(aead_cipher_init, &handle, cipher, &key)) {
        GNU(aead_cipher_encrypt, handle, message, iv.size, NULL, 0, 0, message, SIZE, output,
            &size);
        GNU(aead_cipher_deinit, handle);
    }
}

static void use_mac(int mac) {
    void *handle;
    int key_size = GNU(mac_get_key_size, mac);
    if (!key_size || GNU(hmac_init, &handle, mac, secret_bytes, key_size))
        return;
    GNU(hmac, handle, secret_bytes, SIZE - 1);
    void *copy = GNU_POINTER(hmac_copy, handle);
    if (copy)
        GNU(hmac_deinit, copy, NULL);
    GNU(hmac_deinit, handle, NULL);
}

static void use_digest(int digest) {
    void *handle;
    if (GNU(hash_init, &handle, digest))
        return;
    GNU(hash, handle, secret_bytes, SIZE - 1);
    void *copy = GNU_POINTER(hash_copy, handle);
    if (copy)
        GNU(hash_deinit, copy, output);
    GNU(hash_deinit, handle, output);
}

static void use_all(void) {
    for (const int *cipher = GNU_POINTER(cipher_list, 0); *cipher; cipher++)
        use_cipher(*cipher);
    for (const int *mac = GNU_POINTER(mac_list, 0); *mac; mac++)
        use_mac(*mac);
    for (const int *digest = GNU_POINTER(digest_list, 0); *digest; digest++)
        use_digest(*digest);
    for (int level = 0; level < RANDOM_LEVELS; level++)
        ZERO(GNU(rnd, level, output, SIZE));
}

void run_symmetric(void) {
    // None; AES-NI; SSSE3; AES-NI with PCLMUL; with AVX too; SHA-NI.
    static const char *const features[] = {"0x1", "0x2", "0x4", "0xa", "0x1a", "0x20"};
    if (!start())
        return;
    use_all();
    for (size_t i = 0; i < COUNT(features); i++) {
        GNU(global_deinit, 0);
        ZERO(setenv("GNUTLS_CPUID_OVERRIDE", features[i], 1));
        ZERO(GNU(global_init, 0));
        use_all();
    }
}
