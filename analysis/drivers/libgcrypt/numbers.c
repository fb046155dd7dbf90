// Numbers, points and S-expressions, and every way in which their bytes reach a program.
#include "driver.h"

enum { SIZE = 32, BITS = 8 * SIZE, SECURE = 1 };

static void print_number(void *number) {
    for (int format = STANDARD; format <= UNSIGNED; format++) {
        unsigned char bytes[4 * SIZE];
        void *printed = NULL;
        void *again = NULL;
        size_t size = 0;
        ZERO(CALL("gcry_mpi_print", format, bytes, sizeof bytes, &size, number));
        ZERO(CALL("gcry_mpi_aprint", format, &printed, &size, number));
        ZERO(CALL("gcry_mpi_scan", &again, format, printed, format == HEX ? 0 : size, NULL));
        look_and_free(printed);
        CALL("gcry_mpi_release", again);
    }
}

static void *secret_number(bool secure) {
    void *number = NULL;
    ZERO(CALL("gcry_mpi_scan", &number, UNSIGNED, secret_bytes, SIZE, NULL));
    CALL("gcry_mpi_set_bit", number, 0);
    if (secure)
        CALL("gcry_mpi_set_flag", number, SECURE);
    return number;
}

static void compute(bool secure) {
    void *number = secret_number(secure);
    // A number without limbs gets its first ones from another call.
    for (int bits = 0; bits <= BITS; bits += BITS) {
        void *result = NEW(secure ? "gcry_mpi_snew" : "gcry_mpi_new", bits);
        void *other = NEW("gcry_mpi_copy", number);
        CALL("gcry_mpi_set", result, number);
        CALL("gcry_mpi_randomize", other, BITS, 1);
        CALL("gcry_mpi_mulm", result, result, other, number);
        CALL("gcry_mpi_invm", result, other, number);
        CALL("gcry_mpi_release", result);
        CALL("gcry_mpi_release", other);
    }
    print_number(number);
    void *opaque = NEW("gcry_mpi_set_opaque_copy", NULL, secret_bytes, BITS);
    look_and_release_number(NEW("gcry_mpi_copy", opaque));
    look_and_release_number(opaque);
    opaque = NULL;
    CALL("gcry_mpi_scan", &opaque, OPAQUE, secret_bytes, SIZE, NULL);
    look_and_release_number(opaque);
    CALL("gcry_mpi_release", number);
}

static void take_apart(void *expression) {
    size_t size;
    void *list = NEW("gcry_sexp_find_token", expression, "d", 0);
    look_and_release((void *)CALL("gcry_sexp_car", expression));
    look_and_release((void *)CALL("gcry_sexp_cdr", expression));
    look_and_release((void *)CALL("gcry_sexp_cadr", expression));
    look_and_release(NEW("gcry_sexp_nth", expression, 1));
    look_and_release((void *)CALL("gcry_sexp_nth", list, 1));
    look_and_free(NEW("gcry_sexp_nth_buffer", list, 1, &size));
    look_and_free(NEW("gcry_sexp_nth_string", list, 1));
    look_and_release_number(NEW("gcry_sexp_nth_mpi", list, 1, UNSIGNED));
    look_and_release_number(NEW("gcry_sexp_nth_mpi", list, 1, OPAQUE));
    look_and_release(list);

    void *numbers[2] = {NULL, NULL};
    struct {
        size_t size, offset, length;
        void *data;
    } buffer = {0};
    char *text = NULL;
    ZERO(CALL("gcry_sexp_extract_param", expression, "key", "+d/d&d", &numbers[0], &numbers[1],
              &buffer, NULL));
    CALL("gcry_sexp_extract_param", expression, NULL, "%sd", &text, NULL);
    look_and_release_number(numbers[0]);
    look_and_release_number(numbers[1]);
    look_and_free(buffer.data);
    look_and_free(text);
}

static void run_expressions(bool secure) {
    enum { CANONICAL = 1, ADVANCED = 3 };
    void *number = secret_number(secure);
    void *arguments[] = {&number};
    void *expression = NULL;
    ZERO(CALL("gcry_sexp_build_array", &expression, NULL, "(key(d%m))", arguments));
    look_and_release(expression);
    ZERO(CALL("gcry_sexp_build", &expression, NULL, "(key(d%m)(e%M)(f%b))", number, number,
              sizeof secret_bytes, secret_bytes));
    take_apart(expression);
    for (int form = CANONICAL; form <= ADVANCED; form += ADVANCED - CANONICAL) {
        char text[2048];
        size_t size = CALL("gcry_sexp_sprint", expression, form, text, sizeof text);
        void *again = NULL;
        ZERO(CALL("gcry_sexp_new", &again, text, size, 0));
        look_and_release(again);
        ZERO(CALL("gcry_sexp_create", &again, text, size, 0, NULL));
        look_and_release(again);
        ZERO(CALL("gcry_sexp_sscan", &again, NULL, text, size));
        look_and_release(again);
    }
    look_and_release(expression);
    CALL("gcry_mpi_release", number);
}

static void run_curve(const char *curve) {
    static const char *const names[] = {"p", "a", "b", "n", "d", "g", "q", "q.x", "q@eddsa"};
    void *context = NULL;
    if ((int)CALL("gcry_mpi_ec_new", &context, NULL, curve))
        return;
    void *number = secret_number(true);
    void *base = NEW("gcry_mpi_ec_get_point", "g", context, 1);
    ZERO(CALL("gcry_mpi_ec_set_mpi", "d", number, context));
    ZERO(CALL("gcry_mpi_ec_set_point", "q", base, context));
    for (size_t i = 0; i < COUNT(names); i++)
        look_and_release_number((void *)CALL("gcry_mpi_ec_get_mpi", names[i], context, 1));
    void *key = NULL;
    CALL("gcry_pubkey_get_sexp", &key, 0, context);
    look_and_release(key);
    CALL("gcry_mpi_point_release", base);
    CALL("gcry_mpi_release", number);
    CALL("gcry_ctx_release", context);
}

void run_numbers(void) {
    for (int secure = 0; secure < 2; secure++) {
        compute(secure);
        run_expressions(secure);
    }
    run_curve("NIST P-256");
    run_curve("Ed25519");
    look_and_release((void *)CALL("gcry_pk_get_param", 18, "NIST P-256"));
    if (find_symbol("gcry_get_config"))
        look_and_free((void *)CALL("gcry_get_config", 0, NULL));
}
