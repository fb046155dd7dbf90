// Ciphers, hashes, MACs and key derivation, each with an ordinary handle and a secure one.
#include "driver.h"

enum { MESSAGE_SIZE = 576, ROOM = 1024 };
enum { AES128 = 7, AES256 = 9, CHACHA20 = 316, LAST_CIPHER = 330 };
enum { CFB = 2, STREAM = 4, KEY_WRAP = 7, CCM = 8, OCB = 11, CFB8, XTS, SIV = 15, LAST_MODE = 16 };
enum { SHA256 = 8, SHA512 = 10, LAST_HASH = 340 };

static unsigned char message[ROOM];
static unsigned char output[ROOM];
static const unsigned char nonce[16] = "a nonce or salt.";

static bool has(const char *query, int algorithm) {
    return (int)CALL(query, algorithm, TEST_ALGORITHM, NULL, NULL) == 0;
}

// A step that a mode does not have fails, and does no harm.
static void run_cipher(int algorithm, int mode, bool secure) {
    enum { RESET = 4, SET_CCM_LENGTHS = 69 };
    void *handle = NULL;
    if ((int)CALL("gcry_cipher_open", &handle, algorithm, mode, secure))
        return;
    size_t key_size = CALL("gcry_cipher_get_algo_keylen", algorithm);
    size_t block_size = CALL("gcry_cipher_get_algo_blklen", algorithm);
    bool authenticates = mode >= CCM && mode != CFB8 && mode != XTS;
    bool has_short_nonce = algorithm == CHACHA20 || (mode >= CCM && mode <= OCB) || mode > SIV;
    ZERO(CALL("gcry_cipher_setkey", handle, secret_bytes,
              mode == XTS || mode == SIV ? 2 * key_size : key_size));
    for (int decrypts = 0; decrypts < 2; decrypts++) {
        uint64_t lengths[] = {MESSAGE_SIZE, sizeof nonce, 16};
        if (has_short_nonce || (block_size > 1 && mode != KEY_WRAP))
            CALL("gcry_cipher_setiv", handle, nonce, has_short_nonce ? 12 : block_size);
        CALL("gcry_cipher_ctl", handle, SET_CCM_LENGTHS, lengths, sizeof lengths);
        if (authenticates)
            CALL("gcry_cipher_authenticate", handle, nonce, sizeof nonce);
        CALL("gcry_cipher_ctl", handle, FINALIZE, NULL, 0);
        CALL(decrypts ? "gcry_cipher_decrypt" : "gcry_cipher_encrypt", handle, output, ROOM,
             message, MESSAGE_SIZE);
        if (authenticates)
            CALL("gcry_cipher_gettag", handle, output, 16);
        CALL("gcry_cipher_ctl", handle, RESET, NULL, 0);
    }
    CALL("gcry_cipher_close", handle);
}

static void run_ciphers(void) {
    enum { POLY1305 = 10, ECB = 1 };
    for (int mode = ECB; mode <= LAST_MODE; mode++)
        run_cipher(mode % 2 ? AES128 : AES256, mode, mode % 3 == 0);
    run_cipher(CHACHA20, POLY1305, true);
    for (int algorithm = 1; algorithm <= LAST_CIPHER; algorithm++) {
        if (has("gcry_cipher_algo_info", algorithm)) {
            bool is_stream = CALL("gcry_cipher_get_algo_blklen", algorithm) == 1;
            run_cipher(algorithm, is_stream ? STREAM : CFB, false);
        }
    }
}

// The macro `gcry_md_putc` writes into a handle. What `gcry_md_read` returns is lent, so that is
// not looked at.
static void run_hash(int algorithm, int flags) {
    enum { HMAC = 2 };
    void *handles[2] = {NULL, NULL};
    if ((int)CALL("gcry_md_open", handles, algorithm, flags))
        return;
    if (flags & HMAC &&
        (int)CALL("gcry_md_setkey", handles[0], secret_bytes, sizeof secret_bytes)) {
        CALL("gcry_md_close", handles[0]);
        return;
    }
    CALL("gcry_md_write", handles[0], secret_bytes, sizeof secret_bytes - 1);
    ZERO(CALL("gcry_md_copy", &handles[1], handles[0]));
    for (size_t i = 0; i < COUNT(handles); i++) {
        look(handles[i], 1);
        if ((int)CALL("gcry_md_get_algo_dlen", algorithm))
            CALL("gcry_md_read", handles[i], algorithm);
        else
            CALL("gcry_md_extract", handles[i], algorithm, output, 64);
        CALL("gcry_md_close", handles[i]);
    }
}

static void run_hashes(void) {
    enum { SECURE = 1, HMAC = 2 };
    for (int flags = 0; flags <= (SECURE | HMAC); flags++)
        run_hash(SHA256, flags);
    for (int algorithm = 1; algorithm <= LAST_HASH; algorithm++) {
        if (!has("gcry_md_algo_info", algorithm))
            continue;
        bool has_digest = (int)CALL("gcry_md_get_algo_dlen", algorithm);
        run_hash(algorithm, (int)CALL("gcry_md_get_algo_dlen", algorithm) >= 16 ? HMAC : 0);
        if (has_digest)
            CALL("gcry_md_hash_buffer", algorithm, output, secret_bytes, 64);
    }
    struct {
        size_t size, offset, length;
        void *data;
    } parts[] = {{0, 0, 32, secret_bytes}, {0, 0, 32, message}};
    ZERO(CALL("gcry_md_hash_buffers", SHA512, HMAC, output, parts, COUNT(parts)));
}

static void run_mac(int algorithm, bool secure) {
    void *handle = NULL;
    size_t size = 64;
    if ((int)CALL("gcry_mac_open", &handle, algorithm, secure, NULL))
        return;
    ZERO(CALL("gcry_mac_setkey", handle, secret_bytes,
              (unsigned)CALL("gcry_mac_get_algo_keylen", algorithm)));
    CALL("gcry_mac_setiv", handle, nonce, sizeof nonce);
    CALL("gcry_mac_write", handle, message, MESSAGE_SIZE);
    CALL("gcry_mac_read", handle, output, &size);
    CALL("gcry_mac_verify", handle, output, size);
    CALL("gcry_mac_close", handle);
}

static void run_derivations(void) {
    enum { SALTED_S2K = 17, ITERATED_S2K = 19, PBKDF2 = 34, SCRYPT = 48, ARGON2 = 64, BALLOON };
    size_t size = sizeof passphrase - 1;
    for (int kind = SALTED_S2K; kind <= ITERATED_S2K; kind += 2)
        CALL("gcry_kdf_derive", passphrase, size, kind, SHA256, nonce, 8, 200, 48, output);
    ZERO(CALL("gcry_kdf_derive", passphrase, size, PBKDF2, SHA256, nonce, 16, 2, 48, output));
    CALL("gcry_kdf_derive", passphrase, size, SCRYPT, 2, nonce, 16, 1, 48, output);
    static const struct {
        int kind, variant, count;
        unsigned long costs[4];
    } kinds[] = {{ARGON2, 2, 4, {32, 1, 8, 1}}, {BALLOON, SHA256, 3, {4, 1, 1}}};
    for (size_t i = 0; i < COUNT(kinds) && find_symbol("gcry_kdf_open"); i++) {
        // This takes one argument more than CALL passes.
        int (*open)(void **, int, int, const unsigned long *, unsigned, const void *, size_t,
                    const void *, size_t, const void *, size_t, const void *, size_t) =
            need_symbol("gcry_kdf_open");
        void *handle = NULL;
        if (open(&handle, kinds[i].kind, kinds[i].variant, kinds[i].costs, kinds[i].count,
                 passphrase, size, message, 32, NULL, 0, NULL, 0))
            continue;
        ZERO(CALL("gcry_kdf_compute", handle, NULL));
        ZERO(CALL("gcry_kdf_final", handle, 32, output));
        CALL("gcry_kdf_close", handle);
    }
}

void run_symmetric(void) {
    // HMAC, CMAC, GMAC and Poly1305, alone and with AES.
    static const int macs[] = {101, 201, 401, 501, 502};
    run_ciphers();
    run_hashes();
    for (size_t i = 0; i < 2 * COUNT(macs); i++)
        run_mac(macs[i / 2], i % 2);
    run_derivations();
}
