// A library that needs libssl and libcrypto. `work` makes a key and loads it into a TLS context.
#include <openssl/ssl.h>

int work(void) {
    SSL_CTX *context = SSL_CTX_new(TLS_server_method());
    EVP_PKEY *key = EVP_PKEY_Q_keygen(NULL, NULL, "ED25519");
    int worked = context && key && SSL_CTX_use_PrivateKey(context, key) == 1;
    EVP_PKEY_free(key);
    SSL_CTX_free(context);
    return worked;
}
