// A TLS server on wolfSSL, as a user would write it. It answers each line with facts about the
// connection, for which it reads what the library hands out.
//
//     cc wolfssl_server.c -lwolfssl
//     wolfssl_server PORT KEY CERTIFICATE AUTHORITY [PASSPHRASE]
#include <wolfssl/options.h>

#include <arpa/inet.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wolfssl/ssl.h>

static void check(int result, const char *step) {
    if (result != WOLFSSL_SUCCESS) {
        fprintf(stderr, "%s: %s\n", step, wolfSSL_ERR_error_string(result, NULL));
        exit(1);
    }
}

static int give_passphrase(char *buffer, int size, int writing, void *passphrase) {
    (void)writing;
    return snprintf(buffer, size, "%s", (const char *)passphrase);
}

static void answer(WOLFSSL *ssl) {
    unsigned id_size;
    const unsigned char *id = wolfSSL_SESSION_get_id(wolfSSL_get_session(ssl), &id_size);
    fwrite(id, 1, id_size, stdout);
    WOLFSSL_X509_CHAIN *chain = wolfSSL_get_peer_chain(ssl);
    for (int i = 0; i < wolfSSL_get_chain_count(chain); i++)
        fwrite(wolfSSL_get_chain_cert(chain, i), 1, wolfSSL_get_chain_length(chain, i), stdout);
    WOLFSSL_X509 *peer = wolfSSL_get_peer_certificate(ssl);
    char text[200];
    int size = snprintf(text, sizeof text, "%s peer=%s\n", wolfSSL_get_cipher(ssl),
                        peer ? wolfSSL_X509_get_subjectCN(peer) : "");
    wolfSSL_X509_free(peer);
    wolfSSL_write(ssl, text, size);
}

static void serve(WOLFSSL_CTX *context, int port) {
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    check(!bind(listener, (struct sockaddr *)&address, sizeof address), "bind");
    check(!listen(listener, 8), "listen");
    for (;;) {
        int client = accept(listener, NULL, NULL);
        WOLFSSL *ssl = wolfSSL_new(context);
        check(wolfSSL_set_fd(ssl, client), "socket");
        char line[200];
        int count;
        while ((count = wolfSSL_read(ssl, line, sizeof line)) > 0)
            answer(ssl);
        puts(wolfSSL_ERR_error_string(wolfSSL_get_error(ssl, count), NULL));
        wolfSSL_shutdown(ssl);
        wolfSSL_free(ssl);
        close(client);
    }
}

int main(int argc, char **argv) {
    if (argc < 5)
        return 2;
    signal(SIGPIPE, SIG_IGN);
    check(wolfSSL_Init(), "start");
    WOLFSSL_CTX *context = wolfSSL_CTX_new(wolfSSLv23_server_method());
    wolfSSL_CTX_set_default_passwd_cb(context, give_passphrase);
    wolfSSL_CTX_set_default_passwd_cb_userdata(context, argv[5]);
    int format = strstr(argv[2], ".der") ? WOLFSSL_FILETYPE_ASN1 : WOLFSSL_FILETYPE_PEM;
    check(wolfSSL_CTX_use_certificate_chain_file(context, argv[3]), "certificate");
    check(wolfSSL_CTX_use_PrivateKey_file(context, argv[2], format), "key");
    check(wolfSSL_CTX_load_verify_locations(context, argv[4], NULL), "authority");
    wolfSSL_CTX_set_verify(context, WOLFSSL_VERIFY_PEER, NULL);
    serve(context, (int)strtol(argv[1], NULL, 10));
}
