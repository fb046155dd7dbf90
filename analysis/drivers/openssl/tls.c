// Handshakes and traffic between a client and a server in one process, over real sockets, so that
// the tracer sees which buffers a peer fills.
#include "driver.h"

#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum feature {
    RESUME = 1 << 0,
    NO_TICKETS = 1 << 1,
    OWN_TICKET_KEYS = 1 << 2,
    CLIENT_CERTIFICATE = 1 << 3,
    EARLY_DATA = 1 << 4,
    RETRY_HELLO = 1 << 5,
    NEW_KEYS = 1 << 6,
    PRE_SHARED_KEY = 1 << 7,
    MAC_THEN_ENCRYPT = 1 << 8,
    BULK = 1 << 9,
    KEY_LOG = 1 << 10,
    STORED_SESSION = 1 << 11,
};

static const struct scenario {
    int version;
    const char *key;
    const char *cipher;
    const char *group;
    unsigned features;
} scenarios[] = {
    {TLS1_3_VERSION, "rsa", "TLS_AES_256_GCM_SHA384", "X25519", RESUME | NEW_KEYS | BULK},
    {TLS1_3_VERSION, "p256", "TLS_AES_128_GCM_SHA256", "P-256", RESUME | CLIENT_CERTIFICATE},
    {TLS1_3_VERSION, "ed25519", "TLS_CHACHA20_POLY1305_SHA256", "X25519", RESUME | EARLY_DATA},
    {TLS1_3_VERSION, "ed448", "TLS_AES_128_CCM_SHA256", "X448", RESUME | NO_TICKETS | KEY_LOG},
    {TLS1_3_VERSION, "p384", "TLS_AES_128_CCM_8_SHA256", "P-384", RETRY_HELLO},
    {TLS1_3_VERSION, "p521", "TLS_AES_256_GCM_SHA384", "P-521", RESUME | OWN_TICKET_KEYS},
    {TLS1_3_VERSION, "rsa-pss", "TLS_AES_128_GCM_SHA256", "ffdhe2048", 0},
    {TLS1_3_VERSION, "p256", "TLS_AES_128_GCM_SHA256", "X25519", RESUME | STORED_SESSION},
    {TLS1_3_VERSION, "p256", "TLS_AES_128_GCM_SHA256", "X25519", PRE_SHARED_KEY},
    {TLS1_2_VERSION, "rsa", "ECDHE-RSA-AES256-GCM-SHA384", "X25519", RESUME | NEW_KEYS | BULK},
    {TLS1_2_VERSION, "rsa", "AES128-SHA", NULL, RESUME | NO_TICKETS | MAC_THEN_ENCRYPT | BULK},
    {TLS1_2_VERSION, "rsa", "AES256-GCM-SHA384", NULL, CLIENT_CERTIFICATE | KEY_LOG},
    {TLS1_2_VERSION, "rsa-pss", "DHE-RSA-AES128-CCM", NULL, 0},
    {TLS1_2_VERSION, "dsa", "DHE-DSS-CAMELLIA128-SHA256", NULL, MAC_THEN_ENCRYPT},
    {TLS1_2_VERSION, "p256", "ECDHE-ECDSA-AES128-GCM-SHA256", "P-256", RESUME | OWN_TICKET_KEYS},
    {TLS1_2_VERSION, "p256", "ECDHE-ECDSA-AES128-SHA256", "P-256", MAC_THEN_ENCRYPT | BULK},
    {TLS1_2_VERSION, "p256", "ECDHE-ECDSA-AES256-SHA384", NULL, RESUME | CLIENT_CERTIFICATE},
    {TLS1_2_VERSION, "p256", "ECDHE-ECDSA-ARIA128-GCM-SHA256", NULL, RESUME | STORED_SESSION},
    {TLS1_2_VERSION, "ed25519", "ECDHE-ECDSA-CHACHA20-POLY1305", "X448", RESUME | BULK},
    {TLS1_2_VERSION, "p256", "PSK-AES128-GCM-SHA256", NULL, PRE_SHARED_KEY},
    {TLS1_2_VERSION, "p256", "ECDHE-PSK-CHACHA20-POLY1305", NULL, PRE_SHARED_KEY},
    {TLS1_2_VERSION, "p256", "DHE-PSK-AES128-GCM-SHA256", NULL, PRE_SHARED_KEY},
    {TLS1_2_VERSION, "rsa", "RSA-PSK-AES128-GCM-SHA256", NULL, PRE_SHARED_KEY},
    {TLS1_VERSION, "rsa", "ECDHE-RSA-AES256-SHA", NULL, RESUME},
    {DTLS1_2_VERSION, "p256", "ECDHE-ECDSA-AES128-GCM-SHA256", NULL, RESUME},
};

enum { SMALL = 1000, LARGE = 70000, KEY_SIZE = 32, MOST_FLIGHTS = 32, DATAGRAM_SIZE = 1400 };

static unsigned char payload[LARGE];
static const unsigned char protocols[] = "\x02h2\x08http/1.1";

static int accept_any_peer(int verified, X509_STORE_CTX *chain) {
    (void)verified, (void)chain;
    return 1;
}

static int choose_protocol(SSL *ssl, const unsigned char **chosen, unsigned char *size,
                           const unsigned char *offer, unsigned offer_size, void *unused) {
    (void)ssl, (void)offer_size, (void)unused;
    *chosen = offer + 1;
    *size = offer[0];
    return SSL_TLSEXT_ERR_OK;
}

static int use_ticket_keys(SSL *ssl, unsigned char *name, unsigned char *iv, EVP_CIPHER_CTX *cipher,
                           HMAC_CTX *mac, int encrypting) {
    (void)ssl;
    if (encrypting) {
        memset(name, 'n', 16);
        MUST(RAND_bytes(iv, 16));
    }
    MUST(EVP_CipherInit_ex(cipher, EVP_aes_256_cbc(), NULL, secret_bytes, iv, encrypting));
    MUST(HMAC_Init_ex(mac, secret_bytes + KEY_SIZE, KEY_SIZE, EVP_sha256(), NULL));
    return 1;
}

static unsigned server_shared_key(SSL *ssl, const char *identity, unsigned char *key,
                                  unsigned most) {
    (void)ssl, (void)identity, (void)most;
    memcpy(key, secret_bytes, KEY_SIZE);
    return KEY_SIZE;
}

static unsigned client_shared_key(SSL *ssl, const char *hint, char *identity,
                                  unsigned most_identity, unsigned char *key, unsigned most) {
    snprintf(identity, most_identity, "client");
    return server_shared_key(ssl, hint, key, most);
}

static void ignore_key_log(const SSL *ssl, const char *line) {
    (void)ssl, (void)line;
}

static void use_key(SSL_CTX *context, const char *name) {
    MUST(SSL_CTX_use_certificate_chain_file(context, public_path(name, "crt")));
    MUST(SSL_CTX_use_PrivateKey_file(context, secret_path(name, "pem"), SSL_FILETYPE_PEM));
}

// Returns NULL if this build of the library lacks the version, cipher or group.
static SSL_CTX *make_context(const struct scenario *scenario) {
    bool datagrams = scenario->version == DTLS1_2_VERSION;
    SSL_CTX *context = MADE(SSL_CTX_new(datagrams ? DTLS_method() : TLS_method()));
    SSL_CTX_set_security_level(context, 0);
    if (!SSL_CTX_set_min_proto_version(context, scenario->version) ||
        !SSL_CTX_set_max_proto_version(context, scenario->version) ||
        !(scenario->version == TLS1_3_VERSION ? SSL_CTX_set_ciphersuites : SSL_CTX_set_cipher_list)(
            context, scenario->cipher) ||
        (scenario->group && !SSL_CTX_set1_groups_list(context, scenario->group))) {
        SSL_CTX_free(context);
        return NULL;
    }
    SSL_CTX_set_options(context, SSL_OP_ALLOW_CLIENT_RENEGOTIATION);
    if (scenario->features & NO_TICKETS)
        SSL_CTX_set_options(context, SSL_OP_NO_TICKET);
    if (scenario->features & MAC_THEN_ENCRYPT)
        SSL_CTX_set_options(context, SSL_OP_NO_ENCRYPT_THEN_MAC);
    if (scenario->features & KEY_LOG)
        SSL_CTX_set_keylog_callback(context, ignore_key_log);
    return context;
}

static void set_up_server(SSL_CTX *server, const struct scenario *scenario) {
    use_key(server, scenario->key);
    SSL_CTX_set_mode(server, SSL_MODE_RELEASE_BUFFERS);
    SSL_CTX_set_read_ahead(server, 1);
    MUST(SSL_CTX_set_dh_auto(server, 1));
    MUST(SSL_CTX_set_session_id_context(server, payload, SSL_MAX_SID_CTX_LENGTH));
    SSL_CTX_set_alpn_select_cb(server, choose_protocol, NULL);
    if (scenario->features & CLIENT_CERTIFICATE)
        SSL_CTX_set_verify(server, SSL_VERIFY_PEER, accept_any_peer);
    if (scenario->features & OWN_TICKET_KEYS)
        SSL_CTX_set_tlsext_ticket_key_cb(server, use_ticket_keys);
    if (scenario->features & PRE_SHARED_KEY)
        SSL_CTX_set_psk_server_callback(server, server_shared_key);
    if (scenario->features & EARLY_DATA) {
        MUST(SSL_CTX_set_max_early_data(server, LARGE));
        SSL_CTX_set_options(server, SSL_OP_NO_ANTI_REPLAY);
    }
}

static void set_up_client(SSL_CTX *client, const struct scenario *scenario) {
    SSL_CTX_set_verify(client, SSL_VERIFY_PEER, accept_any_peer);
    MUST(SSL_CTX_set_alpn_protos(client, protocols, sizeof protocols - 1) == 0);
    if (scenario->features & CLIENT_CERTIFICATE)
        use_key(client, scenario->key);
    if (scenario->features & PRE_SHARED_KEY)
        SSL_CTX_set_psk_client_callback(client, client_shared_key);
    if (scenario->features & RETRY_HELLO)
        MUST(SSL_CTX_set1_groups_list(client, "X25519:P-384"));
}

static void must_be_waiting(SSL *ssl, int result) {
    MUST(result > 0 || SSL_get_error(ssl, result) == SSL_ERROR_WANT_READ);
}

static void shake_hands(SSL *client, SSL *server) {
    for (int flight = 0; !SSL_is_init_finished(client) || !SSL_is_init_finished(server); flight++) {
        MUST(flight < MOST_FLIGHTS);
        must_be_waiting(client, SSL_do_handshake(client));
        must_be_waiting(server, SSL_do_handshake(server));
    }
}

static void send_data(SSL *from, SSL *to, int size) {
    static unsigned char received[LARGE];
    MUST(SSL_write(from, payload, size));
    while (size > 0) {
        int count = SSL_read(to, received, sizeof received);
        MUST(count);
        size -= count;
    }
}

static void look_at_session(SSL_SESSION *session) {
    const unsigned char *bytes;
    size_t size;
    look_at_text(SSL_SESSION_get0_hostname(session));
    SSL_SESSION_get0_ticket(session, &bytes, &size);
    look(bytes, size);
    SSL_SESSION_get0_alpn_selected(session, &bytes, &size);
    look(bytes, size);
    if (SSL_SESSION_get0_peer(session))
        look_at_certificate(SSL_SESSION_get0_peer(session));
}

static void send_early_data(SSL *client, SSL *server) {
    unsigned char received[SMALL];
    size_t count;
    MUST(SSL_write_early_data(client, payload, SMALL, &count));
    MUST(SSL_read_early_data(server, received, SMALL, &count) == SSL_READ_EARLY_DATA_SUCCESS);
    look_at_session(SSL_get_session(server));
    must_be_waiting(client, SSL_do_handshake(client));
    MUST(SSL_read_early_data(server, received, SMALL, &count) == SSL_READ_EARLY_DATA_FINISH);
}

static void change_keys(SSL *client, SSL *server) {
    unsigned char byte;
    if (SSL_version(client) == TLS1_3_VERSION) {
        MUST(SSL_key_update(client, SSL_KEY_UPDATE_REQUESTED));
    } else {
        MUST(SSL_renegotiate(client));
        must_be_waiting(client, SSL_do_handshake(client));
        for (int flight = 0; flight < 3; flight++) {
            must_be_waiting(server, SSL_read(server, &byte, 1));
            must_be_waiting(client, SSL_read(client, &byte, 1));
        }
    }
    send_data(client, server, SMALL);
    send_data(server, client, SMALL);
}

static void look_at_connection(SSL *ssl) {
    const unsigned char *protocol;
    unsigned size;
    SSL_get0_alpn_selected(ssl, &protocol, &size);
    look(protocol, size);
    look_at_text(SSL_get_servername(ssl, TLSEXT_NAMETYPE_host_name));
    look_at_text(SSL_get_psk_identity(ssl));
    look_at_session(SSL_get_session(ssl));
    unsigned char exported[KEY_SIZE];
    MUST(SSL_export_keying_material(ssl, exported, sizeof exported, "label", 5, payload, 8, 1));
}

// Takes a session through the forms in which programs cache it.
static SSL_SESSION *store_and_load(SSL_SESSION *session) {
    unsigned char *encoded = NULL;
    int size = i2d_SSL_SESSION(session, &encoded);
    const unsigned char *next = encoded;
    SSL_SESSION *decoded = MADE(d2i_SSL_SESSION(NULL, &next, size));
    look_and_free(encoded, size);
    look_at_session(decoded);
    BIO *text = MADE(BIO_new(BIO_s_mem()));
    MUST(PEM_write_bio_SSL_SESSION(text, decoded));
    look_at_memory_bio(text);
    SSL_SESSION_free(decoded);
    SSL_SESSION_free(session);
    decoded = MADE(PEM_read_bio_SSL_SESSION(text, NULL, NULL, NULL));
    look_at_session(decoded);
    BIO_free(text);
    return decoded;
}

static SSL *make_end(SSL_CTX *context, int socket) {
    SSL *ssl = MADE(SSL_new(context));
    MUST(SSL_set_fd(ssl, socket));
    if (SSL_is_dtls(ssl)) {
        SSL_set_options(ssl, SSL_OP_NO_QUERY_MTU);
        MUST(SSL_set_mtu(ssl, DATAGRAM_SIZE));
    }
    return ssl;
}

static SSL_SESSION *connect_once(const struct scenario *scenario, SSL_CTX *client_context,
                                 SSL_CTX *server_context, SSL_SESSION *resumed) {
    int sockets[2];
    int kind = scenario->version == DTLS1_2_VERSION ? SOCK_DGRAM : SOCK_STREAM;
    MUST(socketpair(AF_UNIX, kind | SOCK_NONBLOCK, 0, sockets) == 0);
    SSL *client = make_end(client_context, sockets[0]);
    SSL *server = make_end(server_context, sockets[1]);
    SSL_set_connect_state(client);
    SSL_set_accept_state(server);
    MUST(SSL_set_tlsext_host_name(client, "localhost"));
    MUST(SSL_set_session(client, resumed));
    if (resumed && scenario->features & EARLY_DATA)
        send_early_data(client, server);
    shake_hands(client, server);
    MUST(!resumed || SSL_session_reused(server));

    send_data(client, server, SMALL);
    send_data(server, client, !resumed && scenario->features & BULK ? LARGE : SMALL);
    if (resumed && scenario->features & NEW_KEYS)
        change_keys(client, server);
    look_at_connection(client);
    look_at_connection(server);
    SSL_SESSION *session = MADE(SSL_get1_session(client));
    SSL_shutdown(client);
    SSL_shutdown(server);
    SSL_free(client);
    SSL_free(server);
    close(sockets[0]);
    close(sockets[1]);
    return session;
}

void run_tls(void) {
    for (const struct scenario *s = scenarios; s < scenarios + COUNT(scenarios); s++) {
        SSL_CTX *server = is_prepared(s->key) ? make_context(s) : NULL;
        if (!server)
            continue;
        SSL_CTX *client = MADE(make_context(s));
        set_up_server(server, s);
        set_up_client(client, s);
        SSL_SESSION *session = connect_once(s, client, server, NULL);
        if (s->features & STORED_SESSION)
            session = store_and_load(session);
        if (s->features & RESUME)
            SSL_SESSION_free(connect_once(s, client, server, session));
        SSL_SESSION_free(session);
        SSL_CTX_free(client);
        SSL_CTX_free(server);
    }
}
