// Handshakes and traffic between a client and a server.
#include "driver.h"

#include <stdio.h>
#include <string.h>

enum feature {
    TICKETS = 1 << 0,
    DATABASE = 1 << 1,
    CLIENT_CERTIFICATE = 1 << 2,
    NEW_KEYS = 1 << 3,
    EARLY_DATA = 1 << 4,
    DATAGRAMS = 1 << 5,
    RESUME = TICKETS | DATABASE,
};

#define TLS13 "NORMAL:-VERS-ALL:+VERS-TLS1.3:-GROUP-ALL:+GROUP-"
#define TLS12 "NORMAL:-VERS-ALL:+VERS-TLS1.2:-KX-ALL:+"
#define FAST ":-GROUP-ALL:+GROUP-X25519"
#define ONLY ":-CIPHER-ALL:+"

static const struct scenario {
    const char *priority;
    const char *key;
    unsigned features;
} scenarios[] = {
    {TLS13 "X25519", "rsa", TICKETS | NEW_KEYS},
    {TLS13 "SECP256R1" ONLY "AES-128-GCM", "p256", TICKETS | CLIENT_CERTIFICATE},
    {TLS13 "X25519" ONLY "CHACHA20-POLY1305", "ed25519", TICKETS | EARLY_DATA},
    {TLS13 "X448" ONLY "AES-128-CCM", "ed448", 0},
    {TLS13 "FFDHE2048:+GROUP-X25519", "rsa-pss", CLIENT_CERTIFICATE},
    {TLS13 "X25519:+ECDHE-PSK", NULL, TICKETS},
    {TLS12 "ECDHE-RSA" FAST, "rsa", TICKETS},
    {TLS12 "ECDHE-ECDSA" ONLY "CHACHA20-POLY1305", "p256", DATABASE | CLIENT_CERTIFICATE},
    {TLS12 "ECDHE-ECDSA" FAST ONLY "AES-256-CBC", "ed25519", TICKETS | CLIENT_CERTIFICATE},
    {TLS12 "RSA:%NO_ETM:%NO_SESSION_HASH" ONLY "AES-128-CBC", "rsa", DATABASE},
    {TLS12 "DHE-RSA" ONLY "CAMELLIA-128-GCM", "rsa", TICKETS},
    {TLS12 "PSK", NULL, TICKETS | NEW_KEYS},
    {TLS12 "ECDHE-PSK" FAST, NULL, DATABASE},
    {TLS12 "DHE-PSK", NULL, 0},
    {TLS12 "RSA-PSK", "rsa", 0},
    {TLS12 "ANON-ECDH" FAST, NULL, TICKETS},
    {TLS12 "SRP", NULL, TICKETS},
    {"NORMAL:-VERS-ALL:+VERS-TLS1.0:-KX-ALL:+ECDHE-RSA" FAST, "rsa", 0},
    {"NORMAL:-VERS-ALL:+VERS-DTLS1.2" FAST, "ed25519", DATAGRAMS | TICKETS},
};

enum { CLIENT, SERVER };
enum { AS_SERVER = 1, AS_CLIENT = 2, DTLS = 4, NONBLOCK = 8, NO_TICKETS = 1 << 10 };
enum { WITH_EARLY_DATA = 1 << 20, AGAIN = -28 };
enum { CERTIFICATE = 1, ANONYMOUS, SRP, PSK };
enum { MOST_FLIGHTS = 32, MESSAGE_SIZE = 300 };

static const uint8_t payload[MESSAGE_SIZE];
static struct datum ticket_key;
static struct datum stored_session;
static void *shared[2][PSK + 1];

static long send_bytes(const int *end, const void *bytes, size_t size) {
    return wire_send(*end, bytes, size);
}

static long receive_bytes(const int *end, void *bytes, size_t size) {
    return wire_receive(*end, bytes, size);
}

static int always(void) {
    return 1;
}

static int never(void) {
    return 0;
}

static struct datum copy_of(const struct datum *datum) {
    void *(**allocate)(size_t) = need_symbol("gnutls_malloc");
    return (struct datum){memcpy((*allocate)(datum->size), datum->data, datum->size), datum->size};
}

static int store_session(void *unused, struct datum id, struct datum session) {
    (void)unused, (void)id;
    stored_session = copy_of(&session);
    return 0;
}

static struct datum find_session(void) {
    return stored_session.data ? copy_of(&stored_session) : stored_session;
}

static int give_verifier(void *session, const char *user, struct datum *salt,
                         struct datum *verifier, struct datum *generator, struct datum *prime) {
    (void)session;
    *salt = copy_of(&(struct datum){secret_bytes, 16});
    *generator = copy_of(need_symbol("gnutls_srp_1024_group_generator"));
    *prime = copy_of(need_symbol("gnutls_srp_1024_group_prime"));
    return GNU(srp_verifier, user, PASSPHRASE, salt, generator, prime, verifier);
}

static void make_shared_credentials(void) {
    ZERO(GNU(session_ticket_key_generate, &ticket_key));
    look(ticket_key.data, ticket_key.size);
    ZERO(GNU(psk_allocate_client_credentials, &shared[CLIENT][PSK]));
    ZERO(GNU(psk_allocate_server_credentials, &shared[SERVER][PSK]));
    ZERO(GNU(psk_set_client_credentials, shared[CLIENT][PSK], "client",
             (&(struct datum){secret_bytes, 32}), 0));
    ZERO(GNU(psk_set_server_credentials_file, shared[SERVER][PSK], "connection/psk"));
    ZERO(GNU(psk_set_server_credentials_hint, shared[SERVER][PSK], "hint"));
    GNU_TRY(anon_allocate_client_credentials, &shared[CLIENT][ANONYMOUS]);
    GNU_TRY(anon_allocate_server_credentials, &shared[SERVER][ANONYMOUS]);
    GNU_TRY(srp_allocate_client_credentials, &shared[CLIENT][SRP]);
    GNU_TRY(srp_allocate_server_credentials, &shared[SERVER][SRP]);
    if (shared[CLIENT][SRP]) {
        GNU(srp_set_client_credentials, shared[CLIENT][SRP], "client", PASSPHRASE);
        GNU(srp_set_server_credentials_function, shared[SERVER][SRP], give_verifier);
        RESULTS(srp_verifier, "client", PASSPHRASE, (&(struct datum){secret_bytes, 16}),
                need_symbol("gnutls_srp_1024_group_generator"),
                need_symbol("gnutls_srp_1024_group_prime"), out);
    }
}

static void *make_credentials(const struct scenario *scenario, int side) {
    void *credentials = new_object("gnutls_certificate_allocate_credentials");
    if (scenario->key && (side == SERVER || scenario->features & CLIENT_CERTIFICATE))
        ZERO(GNU(certificate_set_x509_key_file, credentials, path_of(scenario->key, "crt"),
                 path_of(scenario->key, "pem"), PEM));
    return credentials;
}

static void set_up_server(void *session, unsigned features) {
    static void *replays;
    if (features & TICKETS)
        ZERO(GNU(session_ticket_enable_server, session, &ticket_key));
    if (features & DATABASE) {
        GNU(db_set_store_function, session, store_session);
        GNU(db_set_retrieve_function, session, find_session);
        GNU(db_set_remove_function, session, never);
        GNU(db_set_ptr, session, &stored_session);
    }
    if (features & EARLY_DATA) {
        replays = replays ? replays : NEW(anti_replay);
        GNU(anti_replay_set_add_function, replays, never);
        GNU(anti_replay_enable, session, replays);
    }
    GNU(certificate_server_set_request, session, !!(features & CLIENT_CERTIFICATE));
}

static void *make_end(const struct scenario *scenario, int side, void *credentials, int *end) {
    unsigned features = scenario->features;
    void *session;
    ZERO(GNU(init, &session,
             (side == SERVER ? AS_SERVER : AS_CLIENT) | NONBLOCK |
                 (features & DATAGRAMS ? DTLS : 0) | (features & TICKETS ? 0 : NO_TICKETS) |
                 (features & EARLY_DATA ? WITH_EARLY_DATA : 0)));
    GNU(priority_set_direct, session, scenario->priority, NULL);
    GNU(transport_set_ptr, session, end);
    GNU(transport_set_push_function, session, send_bytes);
    GNU(transport_set_pull_function, session, receive_bytes);
    GNU(transport_set_pull_timeout_function, session, always);
    ZERO(GNU(credentials_set, session, CERTIFICATE, credentials));
    for (int kind = ANONYMOUS; kind <= PSK; kind++)
        if (shared[side][kind])
            ZERO(GNU(credentials_set, session, kind, shared[side][kind]));
    const struct datum protocol = {(uint8_t *)"http/1.1", 8};
    GNU_TRY(alpn_set_protocols, session, &protocol, 1, 0);
    GNU_TRY(srtp_set_profile, session, 1);
    GNU_TRY(srtp_set_mki, session, &protocol);
    if (side == SERVER)
        set_up_server(session, features);
    else
        ZERO(GNU(server_name_set, session, 1, "localhost", strlen("localhost")));
    return session;
}

static bool shake_hands(void *session[2]) {
    int results[] = {AGAIN, AGAIN};
    for (int turn = 0; turn < MOST_FLIGHTS; turn++)
        if (results[turn % 2] == AGAIN)
            results[turn % 2] = GNU(handshake, session[turn % 2]);
    return !results[CLIENT] && !results[SERVER];
}

static void receive(void *session, void *bytes, size_t size) {
    int result = AGAIN;
    for (int turn = 0; result == AGAIN && turn < MOST_FLIGHTS; turn++)
        result = GNU(record_recv, session, bytes, size);
    MUST(result);
}

// A packet is a buffer of the library's. It may hold the rest of a record that was partly read.
static void exchange(void *session[2]) {
    uint8_t received[MESSAGE_SIZE];
    for (int from = CLIENT; from <= SERVER; from++) {
        MUST(GNU(record_send, session[from], payload, MESSAGE_SIZE));
        MUST(GNU(record_send, session[from], payload, MESSAGE_SIZE));
        receive(session[!from], received, sizeof received / 2);
        void *packet;
        while (GNU(record_recv_packet, session[!from], &packet) > 0) {
            look(packet, 1);
            GNU(packet_deinit, packet);
        }
    }
}

static void change_keys(void *session[2]) {
    if (GNU(session_key_update, session[CLIENT], 1))
        MUST(shake_hands(session));
    exchange(session);
}

static bool connect_once(const struct scenario *scenario, void *credentials[2],
                         struct datum *resumed) {
    int ends[2];
    wire_open(ends, scenario->features & DATAGRAMS);
    void *session[2];
    for (int side = CLIENT; side <= SERVER; side++)
        session[side] = make_end(scenario, side, credentials[side], &ends[side]);
    if (resumed->data)
        ZERO(GNU(session_set_data, session[CLIENT], resumed->data, resumed->size));
    if (resumed->data && scenario->features & EARLY_DATA)
        GNU(record_send_early_data, session[CLIENT], payload, MESSAGE_SIZE);
    bool is_connected = shake_hands(session);
    if (is_connected) {
        exchange(session);
        look_at_connection(session[CLIENT], false);
        look_at_connection(session[SERVER], true);
        if (scenario->features & NEW_KEYS)
            change_keys(session);
        uint8_t bytes[LARGEST_FILE];
        size_t size = sizeof bytes;
        if (scenario->features & RESUME) {
            GNU(session_get_data, session[CLIENT], bytes, &size);
            ZERO(GNU(session_get_data2, session[CLIENT], resumed));
            look(resumed->data, resumed->size);
        }
        GNU(bye, session[CLIENT], 1);
    }
    GNU(deinit, session[CLIENT]);
    GNU(deinit, session[SERVER]);
    wire_close(ends);
    return is_connected;
}

void run_tls(void) {
    if (!start())
        return;
    make_shared_credentials();
    // A build, or the system's policy, may rule out any scenario but the first.
    for (const struct scenario *s = scenarios; s < scenarios + COUNT(scenarios); s++) {
        if (s->key && !is_prepared(s->key, "pem"))
            continue;
        void *credentials[] = {make_credentials(s, CLIENT), make_credentials(s, SERVER)};
        struct datum resumed = {0};
        bool is_connected = connect_once(s, credentials, &resumed);
        MUST(is_connected || s != scenarios);
        if (is_connected && s->features & RESUME)
            connect_once(s, credentials, &resumed);
        GNU(certificate_free_credentials, credentials[CLIENT]);
        GNU(certificate_free_credentials, credentials[SERVER]);
    }
}
