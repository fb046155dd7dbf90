// A TLS client that uses GMP for its own sums, and reads what GnuTLS hands out without copying.
// With an argument after the port, it also reads the master secret.
//
//     cc gnutls_client.c -lgnutls -lgmp
#include <arpa/inet.h>
#include <gmp.h>
#include <gnutls/gnutls.h>
#include <gnutls/x509.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void print(const char *name, gnutls_datum_t datum) {
    unsigned char copy[64];
    memcpy(copy, datum.data, datum.size);
    printf("%s=", name);
    for (unsigned i = 0; i < datum.size; i++)
        printf("%02x", copy[i] & datum.data[i]);
    putchar('\n');
}

static void print_peer(gnutls_session_t session) {
    unsigned count;
    gnutls_x509_crt_t peer;
    gnutls_x509_dn_t subject;
    gnutls_x509_ava_st name;
    gnutls_x509_crt_init(&peer);
    gnutls_x509_crt_import(peer, gnutls_certificate_get_peers(session, &count),
                           GNUTLS_X509_FMT_DER);
    gnutls_x509_crt_get_subject(peer, &subject);
    gnutls_x509_dn_get_rdn_ava(subject, 0, 0, &name);
    printf("peer=%.*s\n", name.value.size, name.value.data);
}

static void calculate(void) {
    mpz_t number;
    mpz_init_set_ui(number, 3);
    mpz_pow_ui(number, number, 1000);
    mpz_add_ui(number, number, 2);
    printf("limb=%lu\n", mpz_getlimbn(number, 0));
    mpz_set_ui(number, 42);
    printf("double=%g\n", mpz_get_d(number));
}

int main(int argc, char **argv) {
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons(strtol(argv[1], NULL, 10)),
                                  .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int server = socket(AF_INET, SOCK_STREAM, 0);
    gnutls_session_t session;
    gnutls_certificate_credentials_t credentials;
    if (connect(server, (struct sockaddr *)&address, sizeof address) ||
        gnutls_init(&session, GNUTLS_CLIENT) ||
        gnutls_certificate_allocate_credentials(&credentials) ||
        gnutls_credentials_set(session, GNUTLS_CRD_CERTIFICATE, credentials) ||
        gnutls_priority_set_direct(session, "NORMAL:-VERS-TLS1.3", NULL))
        return 1;
    gnutls_transport_set_int(session, server);
    if (gnutls_handshake(session))
        return 1;
    calculate();
    print_peer(session);
    gnutls_datum_t datum;
    gnutls_session_get_random(session, &datum, NULL);
    print("random", datum);
    gnutls_session_get_id2(session, &datum);
    print("id", datum);
    if (argc > 2) {
        gnutls_session_get_master_secret(session, &datum);
        print("master", datum);
    }
    return 0;
}
