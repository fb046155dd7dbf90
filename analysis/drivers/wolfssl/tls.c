// Handshakes and traffic between a client and a server.
#include "driver.h"

#include <stdio.h>
#include <string.h>

enum feature {
    RESUME = 1 << 0,
    TICKETS = 1 << 1,
    CLIENT_CERTIFICATE = 1 << 2,
    NEW_KEYS = 1 << 3,
    FILL_CACHE = 1 << 4,
    OWN_KEY = 1 << 5, // The connection has the key, and not its context.
};

enum { P256 = 23, X25519 = 29, X448 = 30, FFDHE_2048 = 256 };

static const struct scenario {
    const char *version;
    const char *suite;
    const char *key; // Or a pre-shared one.
    int group;
    unsigned features;
} scenarios[] = {
    {"TLSv1_3", "TLS13-AES256-GCM-SHA384", "rsa", X25519, RESUME | TICKETS | NEW_KEYS},
    {"TLSv1_3", "TLS13-AES128-GCM-SHA256", "ec", P256, CLIENT_CERTIFICATE | RESUME | TICKETS},
    {"TLSv1_3", "TLS13-AES128-CCM-SHA256", "ed25519", X448, CLIENT_CERTIFICATE | OWN_KEY},
    {"TLSv1_3", "TLS13-AES128-GCM-SHA256", "ed448", FFDHE_2048, 0},
    {"TLSv1_3", "TLS13-AES128-GCM-SHA256", NULL, X25519, 0},
    {"TLSv1_2", "ECDHE-RSA-AES256-GCM-SHA384", "rsa", X25519, RESUME | TICKETS},
    {"TLSv1_2", "ECDHE-ECDSA-CHACHA20-POLY1305", "ec", P256, RESUME | CLIENT_CERTIFICATE},
    {"TLSv1_2", "ECDHE-ECDSA-AES128-SHA256", "ed25519", X448, CLIENT_CERTIFICATE},
    {"TLSv1_2", "ECDHE-ECDSA-AES128-GCM-SHA256", "ed448", X25519, 0},
    {"TLSv1_2", "DHE-RSA-CAMELLIA128-SHA", "rsa", FFDHE_2048, CLIENT_CERTIFICATE},
    {"TLSv1_2", "AES128-SHA", "rsa", 0, 0},
    {"TLSv1_2", "ECDHE-RSA-RC4-SHA", "rsa", X25519, 0},
    {"TLSv1_2", "ECDHE-PSK-AES128-CBC-SHA256", NULL, P256, RESUME | FILL_CACHE},
    {"TLSv1_1", "ECDHE-RSA-DES-CBC3-SHA", "rsa", X25519, 0},
    {"DTLSv1_2", "ECDHE-ECDSA-AES128-GCM-SHA256", "ed25519", X25519, RESUME},
};

enum {
    CLIENT,
    SERVER,
    WANT_READ = 2,
    NOTHING_ARRIVED = -2,
    LARGEST_HEADER = 16,
    ID_SIZE = 32,
    CACHED_SESSIONS = 200,
    MOST_FLIGHTS = 32,
    MESSAGE_SIZE = 300,
};

static int send_bytes(void *ssl, const void *bytes, int size, const int *end) {
    (void)ssl;
    return (int)wire_send(*end, bytes, size);
}

// A record's header is read into the connection's own object, and the rest into a buffer.
static int receive_bytes(void *ssl, void *bytes, int size, const int *end) {
    (void)ssl;
    long count =
        (size <= LARGEST_HEADER ? wire_receive_beside_secrets : wire_receive)(*end, bytes, size);
    return count < 0 ? NOTHING_ARRIVED : (int)count;
}

static int accept_any_peer(void) {
    return 1;
}

static int make_cookie(void *ssl, void *cookie, int size) {
    (void)ssl;
    memset(cookie, 'c', size);
    return size;
}

static unsigned server_shared_key(void *ssl, const char *identity, uint8_t *key) {
    (void)ssl, (void)identity;
    memcpy(key, secret_bytes, 32);
    return 32;
}

static unsigned client_shared_key(void *ssl, const char *hint, char *identity, unsigned room,
                                  uint8_t *key) {
    snprintf(identity, room, "client");
    return server_shared_key(ssl, hint, key);
}

// Returns NULL if this build of the library lacks something that the scenario needs.
static void *make_context(const struct scenario *scenario, int side) {
    char method[64];
    snprintf(method, sizeof method, "wolf%s_%s_method", scenario->version,
             side == SERVER ? "server" : "client");
    void *context = find_symbol(method) ? SSL_POINTER(CTX_new, CALL(method, 0)) : NULL;
    if (!context || SSL(CTX_set_cipher_list, context, scenario->suite) != 1)
        return NULL;
    SSL(CTX_SetIOSend, context, send_bytes);
    SSL(CTX_SetIORecv, context, receive_bytes);
    SSL_TRY(CTX_SetGenCookie, context, make_cookie);
    unsigned features = scenario->features;
    SSL(CTX_set_verify, context, side == CLIENT || features & CLIENT_CERTIFICATE, accept_any_peer);
    if (side == CLIENT && features & TICKETS)
        SSL_TRY(CTX_UseSessionTicket, context);
    if (!scenario->key) {
        SSL_TRY(CTX_set_psk_client_callback, context, client_shared_key);
        SSL_TRY(CTX_set_psk_server_callback, context, server_shared_key);
        return find_symbol("wolfSSL_CTX_set_psk_client_callback") ? context : NULL;
    }
    if (!is_prepared(scenario->key, "crt"))
        return NULL;
    if (side == SERVER || features & CLIENT_CERTIFICATE) {
        MUST(SSL(CTX_use_certificate_chain_file, context, path_of(scenario->key, "crt")));
        MUST(SSL(CTX_use_PrivateKey_file, context, path_of(scenario->key, "pem"), PEM));
        SSL_TRY(CTX_check_private_key, context);
        look_at_certificate(SSL_TRY(CTX_get0_certificate, context));
    }
    return context;
}

static void *make_end(const struct scenario *scenario, void *context, int side, int *end) {
    static char protocols[] = "h2,http/1.1";
    void *ssl = MADE(SSL_POINTER(new, context));
    SSL(SetIOReadCtx, ssl, end);
    SSL(SetIOWriteCtx, ssl, end);
    SSL_TRY(dtls_set_using_nonblock, ssl, 1);
    SSL_TRY(UseALPN, ssl, protocols, strlen(protocols), 2);
    SSL_TRY(UseSNI, ssl, 0, "localhost", strlen("localhost"));
    SSL_TRY(KeepArrays, ssl);
    if (side == CLIENT && scenario->group) {
        SSL_TRY(UseSupportedCurve, ssl, scenario->group);
        if (!strcmp(scenario->version, "TLSv1_3"))
            SSL_TRY(UseKeyShare, ssl, scenario->group);
    }
    if (scenario->features & OWN_KEY)
        SSL_TRY(use_PrivateKey_file, ssl, path_of(scenario->key, "pem"), PEM);
    return ssl;
}

static bool shake_hands(void *ssl[2]) {
    for (int flight = 0; flight < MOST_FLIGHTS; flight++) {
        int done = 0;
        for (int side = CLIENT; side <= SERVER; side++) {
            int result = side == CLIENT ? SSL(connect, ssl[side]) : SSL(accept, ssl[side]);
            int error = result == 1 ? 0 : SSL(get_error, ssl[side], result);
            if (error && error != WANT_READ)
                return false;
            done += !error;
        }
        if (done == 2)
            return true;
    }
    return false;
}

static void exchange(void *ssl[2]) {
    static const uint8_t payload[MESSAGE_SIZE];
    static uint8_t received[MESSAGE_SIZE];
    for (int from = CLIENT; from <= SERVER; from++) {
        MUST(SSL(write, ssl[from], payload, MESSAGE_SIZE));
        MUST(SSL(read, ssl[!from], received, sizeof received));
    }
}

static void look_at_connection(void *ssl) {
    char *text = NULL;
    uint16_t size;
    SSL_TRY(ALPN_GetProtocol, ssl, &text, &size);
    look_at_text(text);
    SSL_TRY(ALPN_GetPeerProtocol, ssl, &text, &size);
    look_at_text(text);
    look_at_text(SSL_TRY(get_servername, ssl, 0));
    look_at_text(SSL_TRY(get_cipher, ssl));
    look_at_certificate(SSL_TRY(get_peer_certificate, ssl));
    look_at_certificate(SSL_TRY(get_certificate, ssl));
    void *chain = SSL_TRY(get_peer_cert_chain, ssl);
    look_at_certificate(chain ? SSL_TRY(sk_X509_value, chain, 0) : NULL);
    chain = SSL_TRY(get_peer_chain, ssl);
    if (chain && SSL(get_chain_count, chain))
        look_at_certificate(SSL_TRY(get_chain_X509, chain, 0));
    look_at_certificate(SSL_TRY(SESSION_get0_peer, SSL_TRY(get_session, ssl)));
    uint8_t exported[32];
    SSL_TRY(export_keying_material, ssl, exported, sizeof exported, "label", 5, NULL, 0, 0);
}

// The cache is a global array with a row for each hash of an id. Only pages that are seen to hold
// a secret are protected, so every place in it gets a session.
static void fill_cache(void *context, void *session, uint8_t *encoded, int size) {
    unsigned id_size = 0;
    const void *id = SSL_TRY(SESSION_get_id, session, &id_size);
    uint8_t *encoded_id = id_size == ID_SIZE ? memmem(encoded, size, id, ID_SIZE) : NULL;
    for (int i = 0; encoded_id && i < CACHED_SESSIONS; i++) {
        memset(encoded_id, i, ID_SIZE);
        const uint8_t *next = encoded;
        SSL_TRY(CTX_add_session, context, SSL_TRY(d2i_SSL_SESSION, &session, &next, size));
    }
}

static void store_and_load(const struct scenario *scenario, void *context, void *session) {
    uint8_t *encoded = NULL;
    int size = (int)TRY("wolfSSL_i2d_SSL_SESSION", session, &encoded);
    look(encoded, 1);
    const uint8_t *next = encoded;
    void *copy = encoded ? SSL_TRY(d2i_SSL_SESSION, NULL, &next, size) : NULL;
    if (copy && scenario->features & FILL_CACHE)
        fill_cache(context, copy, encoded, size);
    SSL_TRY(SESSION_free, copy);
    SSL_TRY(SESSION_free, SSL_TRY(SESSION_dup, session));
}

static void *connect_once(const struct scenario *scenario, void *contexts[2], void *resumed) {
    int ends[2];
    wire_open(ends, *scenario->version == 'D');
    void *ssl[2];
    for (int side = CLIENT; side <= SERVER; side++)
        ssl[side] = make_end(scenario, contexts[side], side, &ends[side]);
    if (resumed)
        SSL(set_session, ssl[CLIENT], resumed);
    void *session = NULL;
    if (shake_hands(ssl)) {
        exchange(ssl);
        if (scenario->features & NEW_KEYS && SSL_TRY(update_keys, ssl[CLIENT]))
            exchange(ssl);
        look_at_connection(ssl[CLIENT]);
        look_at_connection(ssl[SERVER]);
        session = SSL_TRY(get1_session, ssl[CLIENT]);
    }
    for (int side = CLIENT; side <= SERVER; side++) {
        SSL(shutdown, ssl[side]);
        SSL_TRY(clear, ssl[side]);
    }
    SSL(free, ssl[CLIENT]);
    SSL(free, ssl[SERVER]);
    wire_close(ends);
    return session;
}

void run_tls(void) {
    start();
    bool any = false;
    for (const struct scenario *s = scenarios; s < scenarios + COUNT(scenarios); s++) {
        void *contexts[] = {make_context(s, CLIENT), make_context(s, SERVER)};
        void *session = contexts[0] && contexts[1] ? connect_once(s, contexts, NULL) : NULL;
        if (session && s->features & RESUME) {
            connect_once(s, contexts, session);
            store_and_load(s, contexts[SERVER], session);
        }
        any |= session != NULL;
        SSL(CTX_free, contexts[CLIENT]);
        SSL(CTX_free, contexts[SERVER]);
    }
    MUST(any);
}
