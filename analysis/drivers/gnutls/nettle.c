// Nettle as programs use it without GnuTLS. Its contexts are the caller's; only numbers and scalars
// are allocated, through GMP.
#include "driver.h"

#define NETTLE(name, ...) as_int(CALL("nettle_" #name, __VA_ARGS__))

struct number {
    int room;
    int size;
    const uint64_t *limbs;
};

struct rsa_public {
    size_t size;
    struct number n, e;
};

static void *generator;
#define RANDOM generator, need_symbol("nettle_yarrow256_random")

static void look_at_number(const struct number *number) {
    look(number->limbs, number->size != 0);
}

static struct number *new_number(void) {
    struct number *number = new_state();
    CALL("__gmpz_init", number);
    return number;
}

static void use_rsa(struct rsa_public *public, void *private) {
    struct number *result = new_number();
    uint8_t plain[LARGEST_FILE];
    size_t size = sizeof plain;
    look_at_number(&public->n);
    MUST(NETTLE(rsa_sha256_sign_digest_tr, public, private, RANDOM, secret_bytes, result));
    look_at_number(result);
    result = new_number();
    MUST(NETTLE(rsa_sha256_sign_digest, private, secret_bytes, result));
    look_at_number(result);
    result = new_number();
    MUST(NETTLE(rsa_encrypt, public, RANDOM, 32, secret_bytes, result));
    look_at_number(result);
    MUST(NETTLE(rsa_decrypt_tr, public, private, RANDOM, &size, plain, result));
    MUST(NETTLE(rsa_decrypt, private, &size, plain, result));
}

static void make_rsa_keys(void) {
    struct rsa_public *public[3];
    void *private[3];
    for (size_t i = 0; i < COUNT(private); i++) {
        NETTLE(rsa_public_key_init, public[i] = new_state());
        NETTLE(rsa_private_key_init, private[i] = new_state());
    }
    CALL("__gmpz_set_ui", &public[0] -> e, 65537);
    MUST(NETTLE(rsa_generate_keypair, public[0], private[0], RANDOM, NULL, NULL, 512, 0));
    use_rsa(public[0], private[0]);

    struct {
        uint8_t *contents;
        size_t room;
        void *allocator[2];
        size_t size;
    } text;
    NETTLE(buffer_init, &text);
    MUST(NETTLE(rsa_keypair_to_sexp, &text, NULL, public[0], private[0]));
    look(text.contents, text.size);
    MUST(NETTLE(rsa_keypair_from_sexp, public[1], private[1], 0, text.size, text.contents));
    look_at_number(&public[1] -> n);
    if (is_prepared("rsa", "der")) {
        struct datum der = read_datum(path_of("rsa", "der"));
        MUST(NETTLE(rsa_keypair_from_der, public[2], private[2], 0, der.size, der.data));
        look_at_number(&public[2] -> n);
    }
}

static void use_curve(void) {
    const void *curve = as_pointer(CALL("nettle_get_secp_256r1", 0));
    void *point = new_state();
    void *scalar = new_state();
    struct number *pair = new_state();
    NETTLE(ecc_point_init, point, curve);
    NETTLE(ecc_scalar_init, scalar, curve);
    NETTLE(ecdsa_generate_keypair, point, scalar, RANDOM);
    NETTLE(dsa_signature_init, pair);
    NETTLE(ecdsa_sign, scalar, RANDOM, 32, secret_bytes, pair);
    look_at_number(pair);
    look_at_number(pair + 1);
    NETTLE(dsa_signature_init, pair);
    NETTLE(ecc_point_get, point, pair, pair + 1);
    look_at_number(pair);
    look_at_number(pair + 1);
    NETTLE(ecc_point_mul, point, scalar, point);

    uint8_t result[64];
    NETTLE(curve25519_mul_g, result, secret_bytes);
    NETTLE(curve25519_mul, result, secret_bytes, result);
    NETTLE(ed25519_sha512_public_key, result, secret_bytes);
    NETTLE(ed25519_sha512_sign, secret_bytes + 32, secret_bytes, 0, NULL, result);
}

// A program may make any number with these, and read its limbs through GMP's macros.
static void make_numbers(void) {
    void *numbers[] = {new_number(), new_number(), new_number(), new_number(), new_state()};
    NETTLE(mpz_set_str_256_u, numbers[0], 32, secret_bytes);
    NETTLE(mpz_set_str_256_s, numbers[1], 32, secret_bytes);
    NETTLE(mpz_random_size, numbers[2], RANDOM, 256);
    NETTLE(mpz_random, numbers[3], RANDOM, numbers[2]);
    NETTLE(mpz_init_set_str_256_u, numbers[4], 32, secret_bytes);
    for (size_t i = 0; i < COUNT(numbers); i++)
        look_at_number(numbers[i]);
    // GnuTLS gives GMP a `realloc` of its own, which then serves the program's numbers too.
    CALL("__gmpz_mul_2exp", numbers[0], numbers[0], 1024);
    look_at_number(numbers[0]);
}

void run_nettle(void) {
    start();
    uint8_t bytes[32];
    generator = new_state();
    NETTLE(yarrow256_init, generator, 0, NULL);
    NETTLE(yarrow256_seed, generator, 32, secret_bytes);
    NETTLE(yarrow256_random, generator, sizeof bytes, bytes);
    if (!find_symbol("nettle_rsa_generate_keypair"))
        return;
    make_rsa_keys();
    use_curve();
    make_numbers();
}
