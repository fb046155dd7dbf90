// Encrypts a block with Nettle alone, under the key in a file, and waits for the end of its input.
//
//     cc nettle_cipher.c -lnettle
#include <fcntl.h>
#include <nettle/aes.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    uint8_t key[AES256_KEY_SIZE];
    if (argc != 2 || read(open(argv[1], O_RDONLY), key, sizeof key) != sizeof key)
        return 2;
    struct aes256_ctx context;
    static uint8_t block[AES_BLOCK_SIZE];
    aes256_set_encrypt_key(&context, key);
    aes256_encrypt(&context, sizeof block, block, block);
    for (size_t i = 0; i < sizeof block; i++)
        printf("%02x", block[i]);
    puts("");
    fflush(stdout);
    return getchar() != EOF;
}
