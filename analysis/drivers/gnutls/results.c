// Reads what GnuTLS hands out. Its results come from the same few helpers as its secrets do, and a
// helper that was seen to make only secrets would be protected for every caller.
#include "driver.h"

#include <string.h>

enum { FULL = 0, RANDOM_SIZE = 32, TLS_UNIQUE = 0, TLS_EXPORTER = 2, EMBED_DATA = 1 };

static void read_public_key(void *public) {
    int number[3];
    RESULTS(pubkey_export2, public, PEM, out);
    RESULTS(pubkey_export2, public, DER, out);
    RESULTS(pubkey_print, public, FULL, out);
    RESULTS(pubkey_export_rsa_raw, public, out, out + 1);
    RESULTS(pubkey_export_dsa_raw, public, out, out + 1, out + 2, out + 3);
    RESULTS(pubkey_export_ecc_raw, public, number, out, out + 1);
    RESULTS(pubkey_export_ecc_x962, public, out, out + 1);
    RESULTS(pubkey_export_gost_raw2, public, number, number + 1, number + 2, out, out + 1, 0);
}

// The parts of a name are the only results that point into libtasn1's own nodes.
static void read_subject(void *certificate) {
    void *name;
    ZERO(GNU(x509_crt_get_subject, certificate, &name));
    for (int part = 0; part < 2; part++)
        RESULTS(x509_dn_get_rdn_ava, name, part, 0, out);
}

static void read_certificate(void *certificate) {
    read_subject(certificate);
    RESULTS(x509_crt_export2, certificate, PEM, out);
    RESULTS(x509_crt_export2, certificate, DER, out);
    RESULTS(x509_crt_print, certificate, FULL, out);
    RESULTS(x509_crt_get_dn3, certificate, out, 0);
    RESULTS(x509_crt_get_raw_dn, certificate, out);
    RESULTS(x509_crt_get_extension_data2, certificate, 0, out);
    void *names = NEW(subject_alt_names);
    struct datum extension = {0};
    unsigned type;
    GNU(x509_crt_get_extension_by_oid2, certificate, "2.5.29.17", 0, &extension, NULL);
    look(extension.data, extension.size);
    GNU(x509_ext_import_subject_alt_names, &extension, names, 0);
    RESULTS(subject_alt_names_get, names, 0, &type, out, out + 1);
    RESULTS(x509_ext_export_subject_alt_names, names, out);
}

static void sign_documents(void *key, const struct key_type *type) {
    void *certificate = NEW(x509_crt);
    struct datum text = read_datum(path_of(type->name, "crt"));
    ZERO(GNU(x509_crt_import, certificate, &text, PEM));
    read_subject(certificate);
    GNU(x509_crt_set_dn_by_oid, certificate, "2.5.4.10", 0, "driver", 6);
    GNU(x509_crt_set_key, certificate, key);
    GNU(x509_crt_sign2, certificate, certificate, key, type->digest, 0);
    read_certificate(certificate);
    if (type->algorithm != ED25519)
        return;
    void *request = NEW(x509_crq);
    GNU(x509_crq_set_key, request, key);
    GNU(x509_crq_set_dn, request, "CN=localhost", NULL);
    GNU(x509_crq_sign2, request, key, type->digest, 0);
    RESULTS(x509_crq_export2, request, PEM, out);
    void *private = NEW(privkey);
    void *document = NEW(pkcs7);
    ZERO(GNU(privkey_import_x509, private, key, 0));
    GNU(pkcs7_sign, document, certificate, private, &text, NULL, NULL, type->digest, EMBED_DATA);
    RESULTS(pkcs7_export2, document, PEM, out);
    RESULTS(pkcs7_get_embedded_data, document, 0, out);
}

void read_everything_about(void *key, const struct key_type *type) {
    int number[3];
    for (int format = DER; format <= PEM; format++) {
        RESULTS(x509_privkey_export2, key, format, out);
        RESULTS(x509_privkey_export2_pkcs8, key, format, NULL, PLAIN, out);
        size_t size = LARGEST_FILE;
        uint8_t bytes[LARGEST_FILE];
        GNU(x509_privkey_export, key, format, bytes, &size);
    }
    RESULTS(x509_privkey_export_gost_raw, key, number, number + 1, number + 2, out, out + 1,
            out + 2);
    void *private = NEW(privkey);
    void *public = NEW(pubkey);
    ZERO(GNU(privkey_import_x509, private, key, 0));
    ZERO(GNU(pubkey_import_privkey, public, private, 0, 0));
    read_public_key(public);
    sign_documents(key, type);
}

void read_encodings(void) {
    static const char *const pairs[][2] = {
        {"gnutls_hex_encode2", "gnutls_hex_decode2"},
        {"gnutls_base64_encode2", "gnutls_base64_decode2"},
        {"gnutls_srp_base64_encode2", "gnutls_srp_base64_decode2"}};
    struct datum secret = {secret_bytes, 32};
    struct datum encoded;
    for (size_t i = 0; i < COUNT(pairs); i++) {
        if (!find_symbol(pairs[i][0]) || (int)CALL(pairs[i][0], &secret, &encoded))
            continue;
        look(encoded.data, encoded.size);
        CALL(pairs[i][1], &encoded, out);
        look_at_results();
    }
    ZERO(GNU(pem_base64_encode2, "KEY", &secret, &encoded));
    look(encoded.data, encoded.size);
    RESULTS(pem_base64_decode2, "KEY", &encoded, out);
    ZERO(GNU(encode_rs_value, &encoded, &secret, &secret));
    look(encoded.data, encoded.size);
    RESULTS(decode_rs_value, &encoded, out, out + 1);
    RESULTS(encode_ber_digest_info, SHA256, &secret, out);
    RESULTS(key_generate, out, 32);
    RESULTS(utf8_password_normalize, PASSPHRASE, strlen(PASSPHRASE), out, 0);
    char *(**duplicate)(const char *) = need_symbol("gnutls_strdup");
    look_at_text((*duplicate)(PASSPHRASE));
}

static void look_at_peer(void *session) {
    unsigned count = 0;
    const struct datum *peers = GNU_POINTER(certificate_get_peers, session, &count);
    const struct datum *ours = GNU_POINTER(certificate_get_ours, session);
    if (peers)
        look(peers->data, peers->size);
    if (ours)
        look(ours->data, ours->size);
    RESULTS(ocsp_status_request_get, session, out);
    RESULTS(dh_get_group, session, out, out + 1);
    RESULTS(dh_get_pubkey, session, out);
    look_at_text(GNU_POINTER(psk_client_get_hint, session));
    look_at_text(as_pointer(TRY("gnutls_srp_server_get_username", session)));
}

void look_at_connection(void *session, bool is_server) {
    look_at_peer(session);
    if (is_server)
        look_at_text(GNU_POINTER(psk_server_get_username, session));
    look_at_text(GNU_POINTER(session_get_desc, session));
    RESULTS(alpn_get_selected_protocol, session, out);
    RESULTS(srtp_get_mki, session, out);
    RESULTS(session_channel_binding, session, TLS_UNIQUE, out);
    RESULTS(session_channel_binding, session, TLS_EXPORTER, out);
    uint8_t exported[32];
    GNU(prf_rfc5705, session, 5, "label", 0, NULL, sizeof exported, exported);

    // These three lie in the session's own object, among its secrets.
    struct datum fields[3] = {0};
    GNU(session_get_random, session, fields, fields + 1);
    GNU(session_get_id2, session, fields + 2);
    for (size_t i = 0; i < COUNT(fields); i++)
        look_at_field(fields[i].data, RANDOM_SIZE);
}
