// Built with: cc @compile_flags.txt secretstream.c -lsodium
// `secretstream -e|-d KEYFILE [CHUNK]` encrypts or decrypts standard input, in the way that
// libsodium's manual shows. Stock, its key and state are readable on the stack.
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    KEY_SIZE = crypto_secretstream_xchacha20poly1305_KEYBYTES,
    HEADER_SIZE = crypto_secretstream_xchacha20poly1305_HEADERBYTES,
    OVERHEAD = crypto_secretstream_xchacha20poly1305_ABYTES,
    FINAL = crypto_secretstream_xchacha20poly1305_TAG_FINAL,
    USUAL_CHUNK = 4096,
};

static int fail(const char *message) {
    fprintf(stderr, "secretstream: %s\n", message);
    return 1;
}

static int encrypt(const unsigned char *key, unsigned char *in, unsigned char *out, size_t chunk) {
    crypto_secretstream_xchacha20poly1305_state state;
    unsigned char header[HEADER_SIZE];
    crypto_secretstream_xchacha20poly1305_init_push(&state, header, key);
    fwrite(header, 1, sizeof header, stdout);
    for (int tag = 0; tag != FINAL;) {
        unsigned long long size;
        size_t count = fread(in, 1, chunk, stdin);
        tag = feof(stdin) || ferror(stdin) ? FINAL : 0;
        crypto_secretstream_xchacha20poly1305_push(&state, out, &size, in, count, NULL, 0, tag);
        fwrite(out, 1, size, stdout);
    }
    return ferror(stdin) ? fail("cannot read") : 0;
}

static int decrypt(const unsigned char *key, unsigned char *in, unsigned char *out, size_t chunk) {
    crypto_secretstream_xchacha20poly1305_state state;
    unsigned char header[HEADER_SIZE];
    if (fread(header, 1, sizeof header, stdin) != sizeof header ||
        crypto_secretstream_xchacha20poly1305_init_pull(&state, header, key) != 0)
        return fail("no header");
    for (unsigned char tag = 0; tag != FINAL;) {
        unsigned long long size;
        size_t count = fread(in, 1, chunk + OVERHEAD, stdin);
        if (crypto_secretstream_xchacha20poly1305_pull(&state, out, &size, &tag, in, count, NULL,
                                                       0) != 0)
            return fail("wrong key, or damaged input");
        fwrite(out, 1, size, stdout);
    }
    return 0;
}

int main(int count, char **words) {
    if (count < 3 || (strcmp(words[1], "-e") != 0 && strcmp(words[1], "-d") != 0))
        return fail("usage: secretstream -e|-d KEYFILE [CHUNK]");
    size_t chunk = count > 3 ? strtoul(words[3], NULL, 10) : USUAL_CHUNK;
    if (!chunk || sodium_init() < 0)
        return fail("cannot start");

    unsigned char key[KEY_SIZE];
    FILE *file = fopen(words[2], "rb");
    if (!file)
        return fail("cannot open the key");
    size_t key_size = fread(key, 1, sizeof key, file);
    fclose(file);
    if (key_size != sizeof key)
        return fail("the key is too short");

    unsigned char *in = malloc(chunk + OVERHEAD);
    unsigned char *out = malloc(chunk + OVERHEAD);
    int status = !in || !out          ? fail("out of memory")
                 : words[1][1] == 'e' ? encrypt(key, in, out, chunk)
                                      : decrypt(key, in, out, chunk);
    sodium_memzero(key, sizeof key);
    free(in);
    free(out);
    return status;
}
