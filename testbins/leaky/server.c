// Built with: cc @compile_flags.txt server.c -lssl -lcrypto
// A TLS server with planted bugs, run as `server CERTIFICATE KEY`. It shakes hands with itself,
// prints "ready", and reads one request, `WHERE BUG ADDRESS`. What the bug discloses goes to
// standard output.
#define OPENSSL_SUPPRESS_DEPRECATED

#include "../require.h"

#include <openssl/rsa.h>
#include <openssl/ssl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

// The compiler must not see what the bugs do.
#define HIDE(pointer) __asm__ volatile("" : "+r"(pointer) : : "memory")

enum { PIECE = 32, RECORD = 64, BUFFER = 4096, BUFFERS = 32, STACK = 16 << 10, FLIGHTS = 16 };
enum { TICK = 50, RELOADS = 400 };

static SSL_CTX *server_context;
static char *record;
static const char *key_path;
static char where[16], bug[32];
static char *address;
static volatile size_t piece = PIECE;

static void reply(const char *bytes, size_t size) {
    HIDE(bytes);
    for (size_t i = 0; i < size; i++)
        putchar(bytes[i]); // NOLINT(clang-analyzer-core.CallAndMessage)
    fflush(stdout);
}

static void over_read(void) {
    reply(record, (char *)sbrk(0) - record);
}

static void read_directly(void) {
    reply(address, piece);
}

static void read_through_memcpy(void) {
    char copy[PIECE];
    reply(memcpy(copy, address, piece), piece);
}

static void read_through_library(void) {
    reply(OPENSSL_memdup(address, piece), piece);
}

// OpenSSL reads the key here on a path that its driver does not take.
static void take_unseen_path(void) {
    const RSA *rsa = EVP_PKEY_get0_RSA(SSL_CTX_get0_privatekey(server_context));
    REQUIRE(BN_mod_word(RSA_get0_p(rsa), 2) == 1);
    fputs("the prime is odd\n", stderr);
}

static void read_after_unseen_path(void) {
    take_unseen_path();
    read_directly();
}

// A server may read its key again at any time, for example when a client names another host.
static void load_key(void) {
    REQUIRE(SSL_CTX_use_PrivateKey_file(server_context, key_path, SSL_FILETYPE_PEM) > 0);
}

static void use_after_free(void) {
    char *buffers[BUFFERS];
    for (int i = 0; i < BUFFERS; i++)
        buffers[i] = malloc(BUFFER);
    for (int i = 0; i < BUFFERS; i++) {
        char *freed = buffers[i];
        HIDE(freed);
        free(freed);
    }
    load_key();
    for (int i = 0; i < BUFFERS; i++)
        reply(buffers[i], BUFFER);
}

static void uninitialised_heap(void) {
    load_key();
    for (size_t size = BUFFER; size; size -= 16)
        reply(malloc(size), size);
}

static __attribute__((noinline)) void reply_with_stack(void) {
    char buffer[STACK];
    char *bytes = buffer;
    HIDE(bytes);
    reply(bytes, sizeof buffer);
}

static void ignore(int number) {
    (void)number;
}

// OpenSSL wipes its frames, but each tick of a timer leaves its registers on the stack.
static void uninitialised_stack(void) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, TICK}, {0, TICK}}, NULL);
    for (int i = 0; i < RELOADS; i++) {
        load_key();
        reply_with_stack();
    }
}

static void serve_request(void) {
    static const struct {
        const char *name;
        void (*run)(void);
    } bugs[] = {{"over-read", over_read},
                {"direct", read_directly},
                {"memcpy", read_through_memcpy},
                {"library", read_through_library},
                {"unseen-path", take_unseen_path},
                {"after-unseen-path", read_after_unseen_path},
                {"use-after-free", use_after_free},
                {"uninitialised-heap", uninitialised_heap},
                {"uninitialised-stack", uninitialised_stack}};
    for (size_t i = 0; i < sizeof bugs / sizeof *bugs; i++)
        if (!strcmp(bug, bugs[i].name))
            bugs[i].run();
}

static void on_signal(int number) {
    (void)number;
    serve_request();
}

// The first time after the server has signed.
static void on_message(int sent, int version, int type, const void *bytes, size_t size, SSL *ssl,
                       void *unused) {
    (void)version, (void)size, (void)ssl, (void)unused;
    if (!sent || type != SSL3_RT_HANDSHAKE || *(const char *)bytes != SSL3_MT_CERTIFICATE_VERIFY)
        return;
    if (!strcmp(where, "callback"))
        serve_request();
    if (!strcmp(where, "handler"))
        raise(SIGUSR1);
}

static void shake_hands(void) {
    SSL *server = SSL_new(server_context);
    SSL *client = SSL_new(SSL_CTX_new(TLS_client_method()));
    BIO *ends[2];
    REQUIRE(server && client && BIO_new_bio_pair(&ends[0], 0, &ends[1], 0));
    SSL_set_bio(server, ends[0], ends[0]);
    SSL_set_bio(client, ends[1], ends[1]);
    for (int flight = 0; !SSL_is_init_finished(server); flight++) {
        REQUIRE(flight < FLIGHTS);
        SSL_connect(client);
        SSL_accept(server);
    }
}

int main(int count, char **words) {
    static char output[BUFFER];
    setvbuf(stdout, output, _IOFBF, sizeof output);
    setvbuf(stdin, NULL, _IONBF, 0);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal}, NULL);
    record = malloc(RECORD);
    REQUIRE(count == 3 && (server_context = SSL_CTX_new(TLS_server_method())));
    SSL_CTX_set_msg_callback(server_context, on_message);
    REQUIRE(SSL_CTX_use_certificate_file(server_context, words[1], SSL_FILETYPE_PEM) > 0);
    key_path = words[2];
    load_key();
    shake_hands();
    puts("ready");
    fflush(stdout);
    REQUIRE(scanf("%15s %31s %p", where, bug, (void **)&address) == 3);
    shake_hands();
    if (!strcmp(where, "program"))
        serve_request();
    return 0;
}
