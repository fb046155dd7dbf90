// A TLS server on Mbed TLS, as a user would write it. It answers each line with facts about the
// connection, which it takes from the library's public structures.
//
//     cc mbedtls_server.c -lmbedtls -lmbedx509 -lmbedcrypto
//     mbedtls_server PORT KEY CERTIFICATE AUTHORITY [PASSPHRASE]
#include <mbedtls/ctr_drbg.h>
#include <mbedtls/entropy.h>
#include <mbedtls/error.h>
#include <mbedtls/net_sockets.h>
#include <mbedtls/ssl.h>
#include <mbedtls/ssl_cache.h>
#include <mbedtls/ssl_ticket.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(int result) {
    if (result) {
        char text[200];
        mbedtls_strerror(result, text, sizeof text);
        fprintf(stderr, "%s\n", text);
        exit(1);
    }
}

static void answer(mbedtls_ssl_context *ssl) {
    const mbedtls_ssl_session *session = ssl->session;
    unsigned char id[sizeof session->id];
    memcpy(id, session->id, session->id_len);
    const mbedtls_x509_crt *peer = session->peer_cert;
    char text[200];
    int size = snprintf(
        text, sizeof text, "%s peer=%.*s\n", mbedtls_ssl_get_ciphersuite_name(session->ciphersuite),
        peer ? (int)peer->subject.val.len : 0, peer ? (const char *)peer->subject.val.p : "");
    fwrite(id, 1, session->id_len, stdout);
    mbedtls_ssl_write(ssl, (unsigned char *)text, size);
}

static void serve(const mbedtls_ssl_config *config, const char *port) {
    mbedtls_net_context listener;
    mbedtls_net_context client;
    mbedtls_ssl_context ssl;
    mbedtls_ssl_init(&ssl);
    check(mbedtls_ssl_setup(&ssl, config));
    check(mbedtls_net_bind(&listener, "127.0.0.1", port, MBEDTLS_NET_PROTO_TCP));
    for (;;) {
        check(mbedtls_net_accept(&listener, &client, NULL, 0, NULL));
        mbedtls_ssl_set_bio(&ssl, &client, mbedtls_net_send, mbedtls_net_recv, NULL);
        unsigned char line[200];
        while (mbedtls_ssl_read(&ssl, line, sizeof line) > 0)
            answer(&ssl);
        mbedtls_ssl_close_notify(&ssl);
        check(mbedtls_ssl_session_reset(&ssl));
        mbedtls_net_free(&client);
    }
}

int main(int argc, char **argv) {
    if (argc < 5)
        return 2;
    mbedtls_entropy_context entropy;
    mbedtls_ctr_drbg_context generator;
    mbedtls_entropy_init(&entropy);
    mbedtls_ctr_drbg_init(&generator);
    check(mbedtls_ctr_drbg_seed(&generator, mbedtls_entropy_func, &entropy, NULL, 0));

    mbedtls_pk_context key;
    mbedtls_x509_crt certificate;
    mbedtls_x509_crt authority;
    mbedtls_pk_init(&key);
    mbedtls_x509_crt_init(&certificate);
    mbedtls_x509_crt_init(&authority);
    check(mbedtls_pk_parse_keyfile(&key, argv[2], argv[5]));
    check(mbedtls_x509_crt_parse_file(&certificate, argv[3]));
    check(mbedtls_x509_crt_parse_file(&authority, argv[4]));

    mbedtls_ssl_cache_context cache;
    mbedtls_ssl_ticket_context tickets;
    mbedtls_ssl_cache_init(&cache);
    mbedtls_ssl_ticket_init(&tickets);
    check(mbedtls_ssl_ticket_setup(&tickets, mbedtls_ctr_drbg_random, &generator,
                                   MBEDTLS_CIPHER_AES_128_CCM, 600));

    mbedtls_ssl_config config;
    mbedtls_ssl_config_init(&config);
    check(mbedtls_ssl_config_defaults(&config, MBEDTLS_SSL_IS_SERVER, MBEDTLS_SSL_TRANSPORT_STREAM,
                                      MBEDTLS_SSL_PRESET_DEFAULT));
    mbedtls_ssl_conf_rng(&config, mbedtls_ctr_drbg_random, &generator);
    mbedtls_ssl_conf_authmode(&config, MBEDTLS_SSL_VERIFY_OPTIONAL);
    mbedtls_ssl_conf_ca_chain(&config, &authority, NULL);
    mbedtls_ssl_conf_session_cache(&config, &cache, mbedtls_ssl_cache_get, mbedtls_ssl_cache_set);
    mbedtls_ssl_conf_session_tickets_cb(&config, mbedtls_ssl_ticket_write, mbedtls_ssl_ticket_parse,
                                        &tickets);
    check(mbedtls_ssl_conf_own_cert(&config, &certificate, &key));
    serve(&config, argv[1]);
}
