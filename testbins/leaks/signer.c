// Built with -lcrypto. `signer KEYFILE` signs one message three times, and prints the signatures.
#include <openssl/evp.h>
#include <openssl/pem.h>
#include <stdio.h>

int main(int argc, char **argv) {
    static const unsigned char message[] = "the same each time";
    BIO *file = argc == 2 ? BIO_new_file(argv[1], "r") : NULL;
    EVP_PKEY *key = file ? PEM_read_bio_PrivateKey(file, NULL, NULL, NULL) : NULL;
    BIO_free(file);
    for (int i = 0; i < 3; i++) {
        unsigned char signature[256];
        size_t size = sizeof signature;
        EVP_MD_CTX *context = EVP_MD_CTX_new();
        if (!key || EVP_DigestSignInit(context, NULL, EVP_sha256(), NULL, key) != 1 ||
            EVP_DigestSign(context, signature, &size, message, sizeof message) != 1)
            return 1;
        fwrite(signature, 1, size, stdout);
        EVP_MD_CTX_free(context);
    }
    EVP_PKEY_free(key);
    return 0;
}
