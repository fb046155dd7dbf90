#include "driver.h"

// One domain is enough: there is no protocol code to keep a key from.
static const char bytes_path[] = "connection/bytes";

unsigned char secret_bytes[256];
char passphrase[41];

void look_and_free(void *bytes) {
    look(bytes, 1);
    CALL("gcry_free", bytes);
}

void look_and_release(void *expression) {
    look(expression, 1);
    CALL("gcry_sexp_release", expression);
}

void look_and_release_number(void *number) {
    enum { IS_OPAQUE = 2 };
    unsigned bits;
    if (number && (int)CALL("gcry_mpi_get_flag", number, IS_OPAQUE))
        look((void *)CALL("gcry_mpi_get_opaque", number, &bits), 1);
    CALL("gcry_mpi_release", number);
}

// Without its pool, the library takes secure memory from `malloc`, where the tracer follows it.
static void start(int generator, bool secure_random_pool) {
    MUST(load_library("libgcrypt.so.20"));
    CALL("gcry_control", SET_PREFERRED_GENERATOR, generator);
    // Gathering entropy from timing jitter would take seconds.
    CALL("gcry_control", DISABLE_PROCESSOR_FEATURE, "intel-rdtsc");
    look_at_text(NEW("gcry_check_version", NULL));
    CALL("gcry_control", DISABLE_SECURE_MEMORY);
    CALL("gcry_control", ENABLE_QUICK_RANDOM);
    if (secure_random_pool)
        CALL("gcry_control", USE_SECURE_RANDOM_POOL);
    CALL("gcry_control", INITIALIZATION_FINISHED);
    read_file(bytes_path, secret_bytes, sizeof secret_bytes);
    read_file("connection/passphrase", passphrase, sizeof passphrase - 1);
}

enum { POOL_GENERATOR = 1, DRBG_GENERATOR = 2 };

static void draw_random_bytes(void) {
    enum { STRONG = 1 };
    unsigned char bytes[64];
    CALL("gcry_randomize", bytes, sizeof bytes, STRONG);
    CALL("gcry_create_nonce", bytes, sizeof bytes);
    CALL("gcry_random_add_bytes", secret_bytes, sizeof bytes, -1);
    look_and_free(NEW("gcry_random_bytes", sizeof bytes, STRONG));
    look_and_free(NEW("gcry_random_bytes_secure", sizeof bytes, STRONG));
}

static void prepare(void) {
    write_random_file(bytes_path, sizeof secret_bytes);
    write_file("connection/passphrase", "a passphrase that has forty bytes in it.", 40);
    start(POOL_GENERATOR, false);
    prepare_keys();
}

static void symmetric(void) {
    start(POOL_GENERATOR, false);
    draw_random_bytes();
    run_symmetric();
}

static void keys(void) {
    start(POOL_GENERATOR, true);
    draw_random_bytes();
    run_numbers();
    run_keys();
}

static void drbg(void) {
    start(DRBG_GENERATOR, false);
    draw_random_bytes();
}

int main(int argc, char **argv) {
    static const struct step steps[] = {
        {"prepare", prepare}, {"symmetric", symmetric}, {"keys", keys}, {"drbg", drbg}};
    return run_step(argc, argv, steps, COUNT(steps));
}
