// Built with: cc @compile_flags.txt sealer.c -lgcrypt
// `sealer PORT PASSFILE CIPHER HASH [secure]` derives two keys from a passphrase, and answers each
// loopback connection's message with its ciphertext in counter mode and two HMACs of that. It wipes
// its own copies, so that stock leaks only what the library keeps.
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <gcrypt.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

enum { KEY_SIZE = 32, LONGEST_MESSAGE = 4096, ITERATIONS = 10, POOL_SIZE = 32768 };

static gcry_cipher_hd_t cipher;
static gcry_md_hd_t hash;
static gcry_mac_hd_t mac;

static void check(gcry_error_t error) {
    if (error) {
        fprintf(stderr, "sealer: %s\n", gcry_strerror(error));
        exit(1);
    }
}

static void load_keys(const char *path, int cipher_kind, int hash_kind, bool secure) {
    char passphrase[256];
    unsigned char keys[2 * KEY_SIZE];
    int file = open(path, O_RDONLY);
    ssize_t size = file < 0 ? -1 : read(file, passphrase, sizeof passphrase);
    check(size < 0 ? gcry_error_from_errno(errno) : 0);
    close(file);
    check(gcry_kdf_derive(passphrase, size, GCRY_KDF_PBKDF2, hash_kind, "sealer", 6, ITERATIONS,
                          sizeof keys, keys));
    check(gcry_cipher_open(&cipher, cipher_kind, GCRY_CIPHER_MODE_CTR,
                           secure ? GCRY_CIPHER_SECURE : 0));
    check(gcry_cipher_setkey(cipher, keys, gcry_cipher_get_algo_keylen(cipher_kind)));
    check(gcry_md_open(&hash, hash_kind, GCRY_MD_FLAG_HMAC | (secure ? GCRY_MD_FLAG_SECURE : 0)));
    check(gcry_md_setkey(hash, keys + KEY_SIZE, KEY_SIZE));
    check(gcry_mac_open(&mac, GCRY_MAC_HMAC_SHA256, secure ? GCRY_MAC_FLAG_SECURE : 0, NULL));
    check(gcry_mac_setkey(mac, keys + KEY_SIZE, KEY_SIZE));
    explicit_bzero(passphrase, sizeof passphrase);
    explicit_bzero(keys, sizeof keys);
}

static void answer(int client, unsigned char *message) {
    ssize_t size = recv(client, message, LONGEST_MESSAGE, MSG_WAITALL);
    if (size <= 0)
        return;
    check(gcry_cipher_reset(cipher));
    check(gcry_cipher_encrypt(cipher, message, size, NULL, 0));
    send(client, message, size, MSG_NOSIGNAL);

    // This macro writes into the handle, and the digest is read from inside it.
    gcry_md_reset(hash);
    for (ssize_t i = 0; i < size; i++)
        gcry_md_putc(hash, message[i]);
    size_t digest_size = gcry_md_get_algo_dlen(gcry_md_get_algo(hash));
    send(client, gcry_md_read(hash, 0), digest_size, MSG_NOSIGNAL);

    unsigned char tag[32];
    size_t tag_size = sizeof tag;
    check(gcry_mac_reset(mac));
    check(gcry_mac_write(mac, message, size));
    check(gcry_mac_read(mac, tag, &tag_size));
    send(client, tag, tag_size, MSG_NOSIGNAL);
}

int main(int count, char **words) {
    if (count < 5 || !gcry_check_version(NULL)) {
        fputs("usage: sealer PORT PASSFILE CIPHER HASH [secure]\n", stderr);
        return 2;
    }
    gcry_control(GCRYCTL_DISABLE_SECMEM_WARN);
    gcry_control(GCRYCTL_INIT_SECMEM, POOL_SIZE, 0);
    gcry_control(GCRYCTL_INITIALIZATION_FINISHED, 0);
    load_keys(words[2], gcry_cipher_map_name(words[3]), gcry_md_map_name(words[4]), count > 5);
    unsigned char *message = gcry_xmalloc_secure(LONGEST_MESSAGE);
    check(gcry_is_secure(message) ? 0 : GPG_ERR_INTERNAL);

    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons(atoi(words[1])),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (listener < 0 || bind(listener, (void *)&address, sizeof address) || listen(listener, 8))
        check(gcry_error_from_errno(errno));
    puts("listening");
    fflush(stdout);
    for (int client; (client = accept(listener, NULL, NULL)) >= 0; close(client))
        answer(client, message);
    return 1;
}
