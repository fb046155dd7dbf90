// Handshakes and traffic between a client and a server.
#include "driver.h"

#include <malloc.h>

enum feature {
    CACHE = 1 << 0,
    TICKETS = 1 << 1,
    CLIENT_CERTIFICATE = 1 << 2,
    RENEGOTIATE = 1 << 3,
    DATAGRAMS = 1 << 4,
    PSK_CALLBACK = 1 << 5,
    OLD_VERSION = 1 << 6,
    MAC_THEN_ENCRYPT = 1 << 7,
};

static const struct scenario {
    const char *suite;
    const char *key;
    unsigned features;
} scenarios[] = {
    {"TLS-ECDHE-ECDSA-WITH-AES-128-GCM-SHA256", "ec", TICKETS},
    {"TLS-ECDHE-RSA-WITH-CHACHA20-POLY1305-SHA256", "rsa", CACHE},
    {"TLS-RSA-WITH-AES-256-GCM-SHA384", "rsa", CACHE | CLIENT_CERTIFICATE},
    {"TLS-RSA-WITH-AES-128-CBC-SHA", "rsa", OLD_VERSION | MAC_THEN_ENCRYPT},
    {"TLS-RSA-PSK-WITH-CAMELLIA-128-CBC-SHA256", "rsa", 0},
    {"TLS-DHE-PSK-WITH-AES-256-CBC-SHA384", NULL, MAC_THEN_ENCRYPT},
    {"TLS-PSK-WITH-AES-128-CCM", NULL, RENEGOTIATE | PSK_CALLBACK | CACHE},
    {"TLS-PSK-WITH-AES-128-CCM-8", NULL, DATAGRAMS | TICKETS},
};

enum {
    CLIENT,
    SERVER,
    WANT_READ = -0x6900,
    HELLO_VERIFY_REQUIRED = -0x6a80,
    AES_256_GCM = 16,
    MASTER_SIZE = 48,
    MOST_FLIGHTS = 32,
    MESSAGE_SIZE = 300,
};

static uint8_t payload[LARGEST_FILE];
static const uint8_t *master_secrets[2];

static int send_bytes(const int *end, const void *bytes, size_t size) {
    return (int)wire_send(*end, bytes, size);
}

// A server decrypts a ticket, and with it a master secret, in the buffer where it arrived.
static int receive_bytes(const int *end, void *bytes, size_t size) {
    long count = wire_receive_beside_secrets(*end, bytes, size);
    return count < 0 ? WANT_READ : (int)count;
}

static int note_master_secret(const uint8_t **place, const uint8_t *master) {
    *place = master;
    return 0;
}

static int give_shared_key(void *unused, void *ssl) {
    (void)unused;
    return MBED(ssl_set_hs_psk, ssl, secret_bytes, 32);
}

static int no_timer(void) {
    return 0;
}

static void set_up_server(void *config, unsigned features) {
    if (features & CACHE) {
        void *cache = new_state();
        MBED(ssl_cache_init, cache);
        MBED(ssl_conf_session_cache, config, cache, need_symbol("mbedtls_ssl_cache_get"),
             need_symbol("mbedtls_ssl_cache_set"));
    }
    if (features & TICKETS && find_symbol("mbedtls_ssl_ticket_setup")) {
        void *keys = new_state();
        MBED(ssl_ticket_init, keys);
        ZERO(MBED(ssl_ticket_setup, keys, RANDOM, AES_256_GCM, 3600));
        MBED(ssl_conf_session_tickets_cb, config, need_symbol("mbedtls_ssl_ticket_write"),
             need_symbol("mbedtls_ssl_ticket_parse"), keys);
    }
    if (features & DATAGRAMS) {
        void *cookies = new_state();
        MBED(ssl_cookie_init, cookies);
        ZERO(MBED(ssl_cookie_setup, cookies, RANDOM));
        MBED(ssl_conf_dtls_cookies, config, need_symbol("mbedtls_ssl_cookie_write"),
             need_symbol("mbedtls_ssl_cookie_check"), cookies);
    }
    if (features & PSK_CALLBACK)
        MBED(ssl_conf_psk_cb, config, give_shared_key, NULL);
}

static void *configure(const struct scenario *scenario, int side, const int *suites) {
    static const int curves[] = {P256, 0};
    unsigned features = scenario->features;
    void *config = new_state();
    MBED(ssl_config_init, config);
    ZERO(MBED(ssl_config_defaults, config, side, !!(features & DATAGRAMS), 0));
    MBED(ssl_conf_rng, config, RANDOM);
    MBED(ssl_conf_ciphersuites, config, suites);
    MBED(ssl_conf_curves, config, curves);
    MBED(ssl_conf_authmode, config, !!(features & CLIENT_CERTIFICATE));
    MBED_TRY(ssl_conf_psk, config, secret_bytes, 32, "client", 6);
    MBED_TRY(ssl_conf_renegotiation, config, 1);
    MBED_TRY(ssl_conf_encrypt_then_mac, config, !(features & MAC_THEN_ENCRYPT));
    MBED_TRY(ssl_conf_export_keys_cb, config, note_master_secret, &master_secrets[side]);
    if (features & OLD_VERSION && find_symbol("mbedtls_ssl_get_key_exchange_md_ssl_tls")) {
        MBED(ssl_conf_min_version, config, 3, 1);
        MBED(ssl_conf_max_version, config, 3, 1);
    }
    if (scenario->key && (side == SERVER || features & CLIENT_CERTIFICATE))
        ZERO(MBED(ssl_conf_own_cert, config, load_certificate(scenario->key),
                  load_key(scenario->key)));
    if (side == SERVER)
        set_up_server(config, features);
    return config;
}

static bool is_done(void *ssl, int result) {
    if (result == HELLO_VERIFY_REQUIRED) {
        ZERO(MBED(ssl_session_reset, ssl));
        ZERO(MBED(ssl_set_client_transport_id, ssl, "client", 6));
    } else {
        MUST(result >= 0 || result == WANT_READ);
    }
    return result >= 0;
}

static void shake_hands(void *ssl[2]) {
    for (int flight = 0, done = 0; done < 2; flight++) {
        MUST(flight < MOST_FLIGHTS);
        done = is_done(ssl[CLIENT], MBED(ssl_handshake, ssl[CLIENT]));
        done += is_done(ssl[SERVER], MBED(ssl_handshake, ssl[SERVER]));
    }
}

static void exchange(void *ssl[2]) {
    static uint8_t received[MESSAGE_SIZE];
    for (int from = CLIENT; from <= SERVER; from++) {
        MUST(MBED(ssl_write, ssl[from], payload, MESSAGE_SIZE));
        MUST(MBED(ssl_read, ssl[!from], received, sizeof received));
    }
}

// Programs read a session's fields, which lie on both sides of its master secret.
static void look_at_session(void *ssl, const uint8_t *master) {
    uint8_t *session = MADE(MBED_POINTER(ssl_get_session_pointer, ssl));
    const uint8_t *end = session + malloc_usable_size(session);
    if (session < master && master + MASTER_SIZE <= end) {
        look_at_field(session, master - session);
        look_at_field(master + MASTER_SIZE, end - master - MASTER_SIZE);
    }
    look_at_certificate(MBED_POINTER(ssl_get_peer_cert, ssl));
}

static void renegotiate(void *ssl[2]) {
    uint8_t byte;
    is_done(ssl[CLIENT], MBED(ssl_renegotiate, ssl[CLIENT]));
    for (int flight = 0; flight < 3; flight++) {
        is_done(ssl[SERVER], MBED(ssl_read, ssl[SERVER], &byte, 1));
        is_done(ssl[CLIENT], MBED(ssl_read, ssl[CLIENT], &byte, 1));
    }
}

static void store_and_load(void *ssl, void *session) {
    static uint8_t stored[LARGEST_FILE];
    size_t size;
    ZERO(MBED(ssl_get_session, ssl, session));
    ZERO(MBED(ssl_session_save, session, stored, sizeof stored, &size));
    MBED(ssl_session_free, session);
    ZERO(MBED(ssl_session_load, session, stored, size));
}

// A DTLS connection can be put aside, and taken up again.
static void suspend(void *ssl, int side) {
    static uint8_t stored[LARGEST_FILE];
    size_t size;
    if (!find_symbol("mbedtls_ssl_context_save") ||
        MBED(ssl_context_save, ssl, stored, sizeof stored, &size))
        return;
    ZERO(MBED(ssl_context_load, ssl, stored, size));
    look_at_session(ssl, master_secrets[side]);
}

static void run(const struct scenario *scenario) {
    const int suites[] = {MBED(ssl_get_ciphersuite_id, scenario->suite), 0};
    unsigned features = scenario->features;
    if (!suites[0] || (features & DATAGRAMS && !find_symbol("mbedtls_ssl_conf_dtls_cookies")))
        return;
    int ends[2];
    void *ssl[] = {new_state(), new_state()};
    void *session = new_state();
    for (int side = CLIENT; side <= SERVER; side++) {
        ZERO(MBED(ssl_setup, ssl[side], configure(scenario, side, suites)));
        MBED(ssl_set_bio, ssl[side], &ends[side], send_bytes, receive_bytes, NULL);
        MBED(ssl_set_timer_cb, ssl[side], NULL, no_timer, no_timer);
    }
    ZERO(MBED(ssl_set_hostname, ssl[CLIENT], "localhost"));
    for (int round = 0; round <= !!(features & (CACHE | TICKETS)); round++) {
        wire_open(ends, features & DATAGRAMS);
        MBED_TRY(ssl_set_client_transport_id, ssl[SERVER], "client", 6);
        if (round)
            ZERO(MBED(ssl_set_session, ssl[CLIENT], session));
        shake_hands(ssl);
        if (features & RENEGOTIATE && find_symbol("mbedtls_ssl_renegotiate"))
            renegotiate(ssl);
        exchange(ssl);
        store_and_load(ssl[CLIENT], session);
        for (int side = CLIENT; side <= SERVER; side++) {
            look_at_session(ssl[side], master_secrets[side]);
            if (features & DATAGRAMS)
                suspend(ssl[side], side);
            MBED(ssl_close_notify, ssl[side]);
            ZERO(MBED(ssl_session_reset, ssl[side]));
        }
        wire_close(ends);
    }
    MBED(ssl_free, ssl[CLIENT]);
    MBED(ssl_free, ssl[SERVER]);
}

void run_tls(void) {
    if (!find_symbol("mbedtls_ssl_setup"))
        return;
    start();
    for (size_t i = 0; i < COUNT(scenarios); i++)
        run(&scenarios[i]);
}
