// Messages, and the general-purpose containers that hold secrets in some calls and are handed to
// the program in others.
#include "driver.h"

#include <openssl/cms.h>
#include <openssl/pkcs12.h>
#include <string.h>

enum { SIZE = 64 };

static const char message[SIZE] = "a message that anyone may read";

static BIO *message_source(void) {
    static BIO *source;
    BIO_free(source);
    source = MADE(BIO_new_mem_buf(message, sizeof message));
    return source;
}

static void use_cms(EVP_PKEY *key, X509 *certificate, STACK_OF(X509) * recipients, BIO *out) {
    CMS_ContentInfo *content = MADE(CMS_sign(certificate, key, NULL, message_source(), CMS_BINARY));
    CMS_SignerInfo *signer = sk_CMS_SignerInfo_value(CMS_get0_SignerInfos(content), 0);
    look_at_string(CMS_SignerInfo_get0_signature(signer));
    CMS_ContentInfo_free(content);
    content = MADE(CMS_encrypt(recipients, message_source(), EVP_aes_256_cbc(), CMS_BINARY));
    look_at_string(*CMS_get0_content(content));
    MUST(CMS_decrypt(content, key, certificate, NULL, out, 0));
    CMS_ContentInfo_free(content);
    content = MADE(CMS_EncryptedData_encrypt(message_source(), EVP_aes_256_cbc(), secret_bytes, 32,
                                             CMS_BINARY));
    look_at_string(*CMS_get0_content(content));
    MUST(CMS_EncryptedData_decrypt(content, secret_bytes, 32, NULL, out, 0));
    CMS_ContentInfo_free(content);
}

static void use_pkcs7(EVP_PKEY *key, X509 *certificate, STACK_OF(X509) * recipients, BIO *out) {
    PKCS7 *content = MADE(PKCS7_sign(certificate, key, NULL, message_source(), PKCS7_BINARY));
    look_at_string(sk_PKCS7_SIGNER_INFO_value(PKCS7_get_signer_info(content), 0)->enc_digest);
    PKCS7_free(content);
    content = MADE(PKCS7_encrypt(recipients, message_source(), EVP_aes_256_cbc(), PKCS7_BINARY));
    look_at_string(content->d.enveloped->enc_data->enc_data);
    look_at_string(sk_PKCS7_RECIP_INFO_value(content->d.enveloped->recipientinfo, 0)->enc_key);
    MUST(PKCS7_decrypt(content, key, certificate, out, 0));
    PKCS7_free(content);
}

static void use_messages(const char *name) {
    EVP_PKEY *key = load_key(name);
    X509 *certificate = load_certificate(name);
    STACK_OF(X509) *recipients = MADE(sk_X509_new_null());
    MUST(sk_X509_push(recipients, certificate));
    BIO *out = MADE(BIO_new(BIO_s_mem()));
    use_cms(key, certificate, recipients, out);
    if (EVP_PKEY_is_a(key, "RSA"))
        use_pkcs7(key, certificate, recipients, out);
    look_at_memory_bio(out);
    BIO_free(out);

    unsigned char *bytes = NULL;
    int size = i2d_X509(certificate, &bytes);
    const unsigned char *next = bytes;
    X509 *parsed = MADE(d2i_X509(NULL, &next, size));
    look_at_certificate(parsed);
    X509_free(parsed);
    next = bytes;
    ASN1_TYPE *any = MADE(d2i_ASN1_TYPE(NULL, &next, size));
    look_at_string(any->value.sequence);
    ASN1_TYPE_free(any);
    look_and_free(bytes, size);
    sk_X509_pop_free(recipients, X509_free);
    EVP_PKEY_free(key);
}

static void use_buffers(void) {
    static const unsigned long flags[] = {0, BUF_MEM_FLAG_SECURE};
    for (size_t i = 0; i < COUNT(flags); i++) {
        BUF_MEM *buffer = MADE(BUF_MEM_new_ex(flags[i]));
        MUST(BUF_MEM_grow(buffer, SIZE));
        look(buffer->data, SIZE);
        MUST(BUF_MEM_grow_clean(buffer, sizeof secret_bytes));
        look(buffer->data, SIZE);
        BUF_MEM_free(buffer);
    }
    BIO *near;
    BIO *far;
    char *waiting;
    MUST(BIO_new_bio_pair(&near, 0, &far, 0));
    MUST(BIO_write(near, message, sizeof message));
    MUST(BIO_nread0(far, &waiting));
    look(waiting, sizeof message);
    BIO_free(near);
    BIO_free(far);
}

static void use_conversions(void) {
    long size;
    char *hex = MADE(OPENSSL_buf2hexstr(secret_bytes, SIZE));
    look_and_free(OPENSSL_hexstr2buf(hex, &size), SIZE);
    look_and_free(hex, 1);
    look_and_free(OPENSSL_asc2uni(passphrase, -1, NULL, NULL), 1);
    look_and_free(OPENSSL_utf82uni(passphrase, -1, NULL, NULL), 1);

    OSSL_PARAM parameter;
    const OSSL_PARAM known[] = {OSSL_PARAM_octet_string("key", NULL, 0), OSSL_PARAM_END};
    MUST(OSSL_PARAM_allocate_from_text(&parameter, known, "key", message, sizeof message, NULL));
    look_and_free(parameter.data, parameter.data_size);

    X509_ALGOR *scheme = MADE(PKCS5_pbe2_set(EVP_aes_256_cbc(), 2, NULL, 0));
    unsigned char *sealed;
    int sealed_size;
    MADE(PKCS12_pbe_crypt(scheme, passphrase, -1, secret_bytes, SIZE, &sealed, &sealed_size, 1));
    look_and_free(sealed, sealed_size);
    X509_ALGOR_free(scheme);
}

// Each kind of string takes its own route through the ASN.1 decoder.
static void use_strings(void) {
    static const int types[] = {V_ASN1_OCTET_STRING, V_ASN1_BIT_STRING, V_ASN1_INTEGER};
    for (size_t i = 0; i < COUNT(types); i++) {
        ASN1_STRING *string = MADE(ASN1_STRING_type_new(types[i]));
        MUST(ASN1_STRING_set(string, message, sizeof message));
        look_at_string(string);
        ASN1_TYPE *any = MADE(ASN1_TYPE_new());
        ASN1_TYPE_set(any, types[i], string);
        unsigned char *bytes = NULL;
        int size = i2d_ASN1_TYPE(any, &bytes);
        const unsigned char *next = bytes;
        ASN1_TYPE_free(any);
        any = MADE(d2i_ASN1_TYPE(NULL, &next, size));
        look_at_string(any->value.asn1_string);
        ASN1_TYPE_free(any);
        look_and_free(bytes, size);
    }
}

// Public data takes much of the route that keys take, and must not get their domain by it.
static void read_public_files(const char *name) {
    X509 *certificate = load_certificate(name);
    EVP_PKEY *key = MADE(X509_get0_pubkey(certificate));
    BIO *file = MADE(BIO_new(BIO_s_mem()));
    MUST(i2d_X509_bio(file, certificate));
    X509_free(MADE(d2i_X509_bio(file, NULL)));
    // Many d2i_*_bio functions are macros for this.
    MUST(i2d_X509_bio(file, certificate));
    X509_free(MADE(ASN1_d2i_bio_of(X509, X509_new, d2i_X509, file, NULL)));
    MUST(i2d_PUBKEY_bio(file, key));
    EVP_PKEY_free(MADE(d2i_PUBKEY_bio(file, NULL)));
    MUST(PEM_write_bio_PUBKEY(file, key));
    EVP_PKEY_free(MADE(PEM_read_bio_PUBKEY(file, NULL, NULL, NULL)));
    if (PEM_write_bio_Parameters(file, key) > 0)
        EVP_PKEY_free(MADE(PEM_read_bio_Parameters(file, NULL)));
    MUST(PEM_write_bio_X509(file, certificate));
    sk_X509_INFO_pop_free(MADE(PEM_X509_INFO_read_bio(file, NULL, NULL, NULL)), X509_INFO_free);
    BIO_free(file);
    X509_free(certificate);
}

// A key file holds these too, and there they count as secret.
static void read_public_parameters(void) {
    BIO *file = MADE(BIO_new(BIO_s_mem()));
    if (is_prepared("dh")) {
        DH *group = MADE(DH_new_by_nid(NID_ffdhe2048));
        MUST(PEM_write_bio_DHparams(file, group));
        DH_free(group);
        group = MADE(PEM_read_bio_DHparams(file, NULL, NULL, NULL));
        MUST(DH_security_bits(group));
        DH_free(group);
    }
    EC_GROUP *curve = MADE(EC_GROUP_new_by_curve_name(NID_X9_62_prime256v1));
    MUST(PEM_write_bio_ECPKParameters(file, curve));
    EC_GROUP_free(curve);
    EC_GROUP_free(MADE(PEM_read_bio_ECPKParameters(file, NULL, NULL, NULL)));
    BIO_free(file);
}

void run_containers(void) {
    read_public_parameters();
    if (is_prepared("dsa"))
        read_public_files("dsa");
    read_public_files("rsa");
    read_public_files("p256");
    use_messages("rsa");
    use_messages("p256");
    use_buffers();
    use_conversions();
    use_strings();
}
