// Public-key operations, with the smallest keys that take the same paths as real ones.
#include "driver.h"

#include <stdio.h>
#include <unistd.h>

enum { LONGEST_KEY = 4096, LONGEST_PATH = 64, CANONICAL = 1 };

static const struct key_type {
    const char *name;
    const char *recipe;
    // Data to sign or encrypt, with a place for that many bytes.
    const char *signs[3];
    const char *encrypts[3];
    int size;
    bool generates_quickly;
} key_types[] = {
    {"rsa",
     "(genkey(rsa(nbits 3:640)))",
     {"(data(flags pkcs1)(hash sha1 %b))", "(data(flags pss)(hash sha1 %b))"},
     {"(data(flags pkcs1)(value %b))", "(data(flags oaep)(value %b))",
      "(data(flags raw)(value %b))"},
     20,
     false},
    {"dsa",
     "(genkey(dsa(nbits 4:1024)))",
     {"(data(flags rfc6979)(hash sha1 %b))"},
     {NULL},
     20,
     false},
    {"elgamal", "(genkey(elg(nbits 3:512)))", {NULL}, {"(data(flags pkcs1)(value %b))"}, 20, false},
    {"ecdsa",
     "(genkey(ecc(curve \"NIST P-256\")(flags no-keytest)))",
     {"(data(flags raw)(value %b))"},
     {NULL},
     32,
     false},
    {"ed25519",
     "(genkey(ecc(curve Ed25519)(flags eddsa no-keytest)))",
     {"(data(flags eddsa)(hash-algo sha512)(value %b))"},
     {NULL},
     32,
     true},
    {"x25519",
     "(genkey(ecc(curve Curve25519)(flags djb-tweak no-keytest)))",
     {NULL},
     {"(data(flags raw)(value %b))"},
     32,
     true},
};

static const char *path_of(const struct key_type *type) {
    static char path[LONGEST_PATH];
    snprintf(path, sizeof path, "connection/%s", type->name);
    return path;
}

// NULL if the library was built without this type.
static void *generate(const struct key_type *type) {
    void *recipe = NULL;
    void *key = NULL;
    ZERO(CALL("gcry_sexp_new", &recipe, type->recipe, 0, 1));
    CALL("gcry_pk_genkey", &key, recipe);
    look_and_release(recipe);
    return key;
}

void prepare_keys(void) {
    for (const struct key_type *type = key_types; type < key_types + COUNT(key_types); type++) {
        void *pair = generate(type);
        if (!pair)
            continue;
        char text[LONGEST_KEY];
        void *key = NEW("gcry_sexp_find_token", pair, "private-key", 0);
        write_file(path_of(type), text,
                   CALL("gcry_sexp_sprint", key, CANONICAL, text, sizeof text));
    }
}

static void *data_for(const struct key_type *type, const char *format) {
    void *data = NULL;
    ZERO(CALL("gcry_sexp_build", &data, NULL, format, type->size, secret_bytes));
    return data;
}

static void sign(const struct key_type *type, void *key, const char *format) {
    void *data = data_for(type, format);
    void *signature = NULL;
    ZERO(CALL("gcry_pk_sign", &signature, data, key));
    look_and_release(signature);
    look_and_release(data);
}

// What `gcry_pk_encrypt` returns does not name its padding, so the flags are put back.
static void encrypt_and_decrypt(const struct key_type *type, void *key, const char *format) {
    void *data = data_for(type, format);
    void *sealed = NULL;
    void *request = NULL;
    void *opened = NULL;
    ZERO(CALL("gcry_pk_encrypt", &sealed, data, key));
    void *flags = NEW("gcry_sexp_find_token", data, "flags", 0);
    void *values = NEW("gcry_sexp_nth", sealed, 1);
    ZERO(CALL("gcry_sexp_build", &request, NULL, "(enc-val%S%S)", flags, values));
    ZERO(CALL("gcry_pk_decrypt", &opened, request, key));
    void *expressions[] = {data, sealed, flags, values, request, opened};
    for (size_t i = 0; i < COUNT(expressions); i++)
        look_and_release(expressions[i]);
}

void run_keys(void) {
    for (const struct key_type *type = key_types; type < key_types + COUNT(key_types); type++) {
        if (access(path_of(type), F_OK))
            continue;
        char text[LONGEST_KEY];
        unsigned char grip[20];
        void *key = NULL;
        ZERO(CALL("gcry_sexp_new", &key, text, read_file(path_of(type), text, sizeof text), 0));
        CALL("gcry_pk_get_nbits", key);
        CALL("gcry_pk_get_keygrip", key, grip);
        for (size_t i = 0; i < COUNT(type->signs) && type->signs[i]; i++)
            sign(type, key, type->signs[i]);
        for (size_t i = 0; i < COUNT(type->encrypts) && type->encrypts[i]; i++)
            encrypt_and_decrypt(type, key, type->encrypts[i]);
        look_and_release(key);
        if (type->generates_quickly)
            look_and_release(generate(type));
    }
    enum { CURVE25519 = 1 };
    unsigned char point[32];
    if (find_symbol("gcry_ecc_mul_point"))
        CALL("gcry_ecc_mul_point", CURVE25519, point, secret_bytes, NULL);
}
