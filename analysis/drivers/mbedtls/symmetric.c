// Every cipher and digest, since each has an allocation site of its own for its state.
#include "driver.h"

enum { BLOCKS = 64, TAG_SIZE = 16, NONCE_SIZE = 12 };

static const uint8_t message[BLOCKS];
static uint8_t output[4 * BLOCKS];

static void use_cipher(int type) {
    const struct {
        int type, mode;
        unsigned key_bits;
        const char *name;
        unsigned iv_size;
    } *info = MBED_POINTER(cipher_info_from_type, type);
    static void *context;
    context = context ? context : new_state();
    size_t size;
    for (int encrypts = 0; encrypts < 2; encrypts++) {
        MBED(cipher_init, context);
        ZERO(MBED(cipher_setup, context, info));
        MBED(cipher_setkey, context, secret_bytes, info->key_bits, encrypts);
        MBED(cipher_crypt, context, message, info->iv_size, message, BLOCKS, output, &size);
        MBED_TRY(cipher_auth_encrypt_ext, context, message, NONCE_SIZE, NULL, 0, message, BLOCKS,
                 output, sizeof output, &size, TAG_SIZE);
        MBED(cipher_free, context);
    }
    MBED_TRY(cipher_cmac, info, secret_bytes, info->key_bits, message, BLOCKS, output);
}

static void use_digest(int type) {
    const void *info = MBED_POINTER(md_info_from_type, type);
    void *context = new_state();
    ZERO(MBED(md_setup, context, info, 1));
    ZERO(MBED(md_hmac_starts, context, secret_bytes, 32));
    ZERO(MBED(md_hmac_update, context, secret_bytes, sizeof secret_bytes - 1));
    ZERO(MBED(md_hmac_finish, context, output));
    MBED_TRY(pkcs5_pbkdf2_hmac, context, secret_bytes, 32, message, 8, 2, 32, output);
    MBED(md_free, context);
    MBED_TRY(hkdf, info, message, 8, secret_bytes, 32, message, 8, output, 32);
    MBED_TRY(pkcs12_derivation, output, 32, secret_bytes, 32, message, 8, type, 1, 2);
}

void run_symmetric(void) {
    start();
    for (const int *type = MBED_POINTER(cipher_list, 0); *type; type++)
        use_cipher(*type);
    for (const int *type = MBED_POINTER(md_list, 0); *type; type++)
        use_digest(*type);
    void *drbg = new_state();
    MBED_TRY(hmac_drbg_init, drbg);
    MBED_TRY(hmac_drbg_seed_buf, drbg, MBED_POINTER(md_info_from_type, SHA256), secret_bytes, 48);
    MBED_TRY(hmac_drbg_random, drbg, output, 32);
}
