// Takes libsodium through each kind of operation on a key. Its states are the program's, so only
// password hashing has memory of its own; the rest shows which code handles secrets.
#include "../common/common.h"

#include <stdio.h>
#include <string.h>

// Long enough for the widest vector code, with a tail for the narrower kinds.
enum { MESSAGE_SIZE = 1024 + 256 + 64 + 7, ROOM = 2048, LONGEST_NAME = 96, SALT_SIZE = 32 };

// One domain is enough: there is no protocol code to keep a key from.
static const char key_path[] = "connection/key";

static unsigned char key[160];
static const unsigned char nonce[SALT_SIZE] = "a nonce or salt, which is public";
static unsigned char message[ROOM];
static unsigned char sealed[ROOM];
static unsigned char tag[64];
static _Alignas(64) unsigned char state[ROOM];

static const char *named(const char *family, const char *operation) {
    static char name[LONGEST_NAME];
    snprintf(name, sizeof name, "crypto_%s%s", family, operation);
    return name;
}

// Minimal builds lack many families, and each release adds some.
#define RUN(family, operation, ...)                                                                \
    (find_symbol(named(family, operation)) ? ZERO(CALL(named(family, operation), __VA_ARGS__))     \
                                           : (void)0)
#define FOR_EACH(name, ...)                                                                        \
    for (const char *const *each = (const char *const[]){__VA_ARGS__, NULL}, *(name) = *each;      \
         (name); (name) = *++each)

static void fill_plainly(void *bytes, size_t size) {
    memset(bytes, 1, size);
}

static void start(void) {
    MUST(load_library("libsodium.so.23") || load_library("libsodium.so.26"));
    // The canary of `sodium_malloc` is drawn now. It is no secret: the program has copies.
    static void *plain_generator[6] = {[4] = (void *)fill_plainly};
    ZERO(CALL("randombytes_set_implementation", plain_generator));
    ZERO(CALL("sodium_init"));
    ZERO(CALL("randombytes_set_implementation",
              need_symbol("randombytes_sysrandom_implementation")));
    read_file(key_path, key, sizeof key);
}

static void prepare(void) {
    write_random_file(key_path, sizeof key);
}

static void run_aead(const char *family) {
    unsigned long long size = 0;
    RUN(family, "_encrypt", sealed, &size, message, MESSAGE_SIZE, nonce, 13, NULL, nonce, key);
    RUN(family, "_decrypt", message, &size, NULL, sealed, size, nonce, 13, nonce, key);
}

static void run_secretstream(void) {
    enum { TAG_REKEY = 2, OVERHEAD = 17 };
    const char *family = "secretstream_xchacha20poly1305";
    unsigned char header[24];
    RUN(family, "_init_push", state, header, key);
    RUN(family, "_push", state, sealed, NULL, message, MESSAGE_SIZE, NULL, 0, TAG_REKEY);
    RUN(family, "_init_pull", state, header, key);
    RUN(family, "_pull", state, message, NULL, tag, sealed, MESSAGE_SIZE + OVERHEAD, NULL, 0);
}

static void run_hashes(void) {
    FOR_EACH(family, "auth_hmacsha256", "auth_hmacsha512", "auth_hmacsha512256", "onetimeauth") {
        RUN(family, "", tag, message, MESSAGE_SIZE, key);
        RUN(family, "_verify", tag, message, MESSAGE_SIZE, key);
        RUN(family, "_init", state, key, sizeof key);
        RUN(family, "_update", state, message, MESSAGE_SIZE);
        RUN(family, "_final", state, tag);
    }
    FOR_EACH(family, "hash_sha256", "hash_sha512", "shorthash_siphash24", "shorthash_siphashx24") {
        RUN(family, "", tag, key, sizeof key, key);
    }
    RUN("generichash", "", tag, 32, message, MESSAGE_SIZE, key, 32);
    RUN("generichash", "_init", state, key, 64, 64);
    RUN("generichash", "_update", state, key, sizeof key);
    RUN("generichash", "_final", state, tag, 64);
    RUN("kdf", "_derive_from_key", tag, 32, 1, nonce, key);
    FOR_EACH(family, "kdf_hkdf_sha256", "kdf_hkdf_sha512") {
        RUN(family, "_extract", tag, nonce, sizeof nonce, key, sizeof key);
        RUN(family, "_expand", state, 100, nonce, sizeof nonce, tag);
    }
}

static void run_encodings(void) {
    enum { BASE64_ORIGINAL = 1 };
    char text[2 * sizeof tag + 1];
    CALL("sodium_bin2hex", text, sizeof text, key, sizeof tag);
    ZERO(CALL("sodium_hex2bin", tag, sizeof tag, text, sizeof text - 1, NULL, NULL, NULL));
    CALL("sodium_bin2base64", text, sizeof text, key, 48, BASE64_ORIGINAL);
    ZERO(CALL("sodium_base642bin", tag, sizeof tag, text, 64, NULL, NULL, NULL, BASE64_ORIGINAL));
    ZERO(CALL("sodium_memcmp", tag, key, 48));
    void *guarded = MADE((void *)CALL("sodium_malloc", sizeof key));
    memcpy(guarded, key, sizeof key);
    CALL("sodium_free", guarded);
}

static void symmetric(void) {
    start();
    FOR_EACH(family, "aead_chacha20poly1305", "aead_chacha20poly1305_ietf",
             "aead_xchacha20poly1305_ietf", "aead_aegis128l", "aead_aegis256") {
        run_aead(family);
    }
    if ((int)CALL("crypto_aead_aes256gcm_is_available"))
        run_aead("aead_aes256gcm");
    FOR_EACH(family, "secretbox", "secretbox_xchacha20poly1305") {
        RUN(family, "_easy", sealed, message, MESSAGE_SIZE, nonce, key);
        RUN(family, "_open_easy", message, sealed, MESSAGE_SIZE + 16, nonce, key);
    }
    FOR_EACH(family, "stream_chacha20", "stream_xchacha20", "stream_xsalsa20", "stream_salsa2012",
             "stream_salsa208") {
        RUN(family, "", sealed, MESSAGE_SIZE, nonce, key);
        RUN(family, "_xor", sealed, message, MESSAGE_SIZE, nonce, key);
    }
    run_secretstream();
    run_hashes();
    run_encodings();
    CALL("crypto_secretbox_keygen", tag);
    CALL("randombytes_buf_deterministic", sealed, MESSAGE_SIZE, key);
}

static void public_key(void) {
    unsigned char public[32];
    unsigned char secret[64];
    start();
    FOR_EACH(family, "box", "box_curve25519xchacha20poly1305") {
        RUN(family, "_seed_keypair", public, secret, key);
        RUN(family, "_seal", sealed, message, 100, public);
        RUN(family, "_seal_open", message, sealed, 100 + 48, public, secret);
    }
    RUN("kx", "_keypair", public, secret);
    RUN("kx", "_client_session_keys", tag, tag + 32, public, secret, public);
    RUN("kx", "_server_session_keys", tag, tag + 32, public, secret, public);
    RUN("sign", "_keypair", public, secret);
    RUN("sign", "_detached", tag, NULL, message, MESSAGE_SIZE, secret);
    RUN("sign", "_verify_detached", tag, message, MESSAGE_SIZE, public);
    RUN("sign", "_init", state);
    RUN("sign", "_final_create", state, tag, NULL, secret);
    RUN("sign", "_ed25519_sk_to_curve25519", tag, secret);
    FOR_EACH(family, "scalarmult_ed25519", "scalarmult_ristretto255") {
        RUN(family, "_base", public, key);
        RUN(family, "", tag, key, public);
    }
    RUN("core_ed25519", "_scalar_invert", tag, key);
}

static void passwords(void) {
    enum { PASSES = 3, ARGON2_MEMORY = 8192, ARGON2I = 1, ARGON2ID = 2 };
    char stored[128];
    start();
    for (int kind = ARGON2I; kind <= ARGON2ID; kind++) {
        RUN("pwhash", "", state, 100, key, 32, nonce, PASSES, ARGON2_MEMORY, kind);
        RUN("pwhash", "_str_alg", stored, key, sizeof key, PASSES, ARGON2_MEMORY, kind);
        RUN("pwhash", "_str_verify", stored, key, sizeof key);
    }
    const char *scrypt = "pwhash_scryptsalsa208sha256";
    RUN(scrypt, "_ll", key, sizeof key, nonce, sizeof nonce, 4, 1, 2, tag, sizeof tag);
}

int main(int argc, char **argv) {
    static const struct step steps[] = {{"prepare", prepare},
                                        {"symmetric", symmetric},
                                        {"public-key", public_key},
                                        {"passwords", passwords}};
    return run_step(argc, argv, steps, COUNT(steps));
}
