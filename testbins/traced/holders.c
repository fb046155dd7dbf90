// Puts the secret from the file `key` into the kind of memory that its argument names.
// Build: cc holders.c -pthread; also with -static, -static-pie or -no-pie.
// tests/test_trace.py says what a trace of each case must show.
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// Blocks are left for the tracer to find at the exit, and the tests set the variable.
// NOLINTBEGIN(clang-analyzer-unix.Malloc, clang-analyzer-core.NonNullParamChecker)

#define APART __attribute__((noipa))
#define USE(pointer) __asm__ volatile("" : : "r"(pointer) : "memory")

enum { SIZE = 32 };

unsigned char global_key[SIZE], global_other[SIZE], named_key[SIZE] = "a key that was compiled in";
__thread unsigned char local_key[SIZE];
static unsigned char table[256];

APART static void *secret_block(size_t size) {
    void *block = malloc(size);
    USE(block);
    return block;
}

APART static void *public_block(size_t size) {
    void *block = malloc(size);
    USE(block);
    return block;
}

APART static void read_file(const char *path, void *to) {
    int file = open(path, O_RDONLY);
    if (read(file, to, SIZE) != SIZE)
        exit(1);
    close(file);
}

APART static void mix(unsigned char *to, const unsigned char *from) {
    for (int i = 0; i < SIZE; i++)
        to[i] = from[i] * 3 + 1;
}

APART static void send_out(int file, const void *bytes) {
    if (write(file, bytes, SIZE) != SIZE)
        exit(1);
}

APART static void heap(void) {
    read_file("key", secret_block(SIZE));
    read_file("other", public_block(SIZE));
}

APART static void frame(void) {
    unsigned char key[SIZE];
    read_file("key", key);
    USE(key);
}

APART static void global(void) {
    read_file("key", global_key);
    read_file("other", global_other);
}

APART static void *in_thread(void *unused) {
    read_file("key", local_key);
    return unused;
}

APART static void thread(void) {
    pthread_t other;
    pthread_create(&other, NULL, in_thread, NULL);
    pthread_join(other, NULL);
}

APART static void mapping(void) {
    read_file("key", mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
}

APART static void stream(void) {
    fgets(secret_block(SIZE), SIZE, fopen("key", "r"));
}

APART static void input(void) {
    fgets(secret_block(SIZE), SIZE, stdin);
}

APART static void environment(void) {
    USE(strdup(getenv("PASSWORD")));
}

APART static void random_key(void) {
    getentropy(secret_block(SIZE), SIZE);
    USE(public_block(SIZE));
}

APART static void named(void) {
    memcpy(secret_block(SIZE), named_key, SIZE);
}

APART static void grown(void) {
    void *key = secret_block(SIZE);
    read_file("key", key);
    USE(public_block(SIZE));
    USE(realloc(key, 1 << 20));
}

APART static void looked_up(void) {
    for (int i = 0; i < 256; i++)
        table[i] = i * 7;
    read_file("key", global_key);
    volatile unsigned char *entries = secret_block(SIZE);
    for (int i = 0; i < SIZE; i++)
        entries[i] = table[global_key[i]];
}

APART static void sent(void) {
    read_file("key", global_key);
    unsigned char *output = public_block(SIZE);
    mix(output, global_key);
    send_out(STDOUT_FILENO, output);
    mix(output, global_key);
    fwrite(output, 1, SIZE, fopen("result", "w"));
    free(output);
}

APART static void kept(void) {
    read_file("key", global_key);
    unsigned char *both = secret_block(3 * SIZE);
    mix(both, global_key);
    mix(both + 2 * SIZE, global_key);
    send_out(STDOUT_FILENO, both);
    raise(SIGKILL);
}

APART static void leaked(void) {
    read_file("key", global_key);
    send_out(STDERR_FILENO, global_key);
}

APART static size_t measure(const char *text) {
    return strlen(text) + 1;
}

// The vector that finds the end of the text also covers the start of the key.
APART static void neighbour(void) {
    char *text = public_block(24);
    read_file("key", secret_block(SIZE));
    memcpy(text, "twenty-three letters...", 24);
    USE(measure(text));
}

static jmp_buf back;

APART static void on_signal(int signal) {
    siglongjmp(back, signal);
}

APART static void jumped(void) {
    unsigned char key[SIZE];
    signal(SIGSEGV, on_signal);
    if (!sigsetjmp(back, 1))
        *(volatile char *)mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) = 0;
    read_file("key", key);
    USE(key);
}

APART static void check_password(const char *password) {
    USE(password);
}

APART static void received(void) {
    char *line = secret_block(2 * SIZE);
    ssize_t size = read(STDIN_FILENO, line, 2 * SIZE - 1);
    line[size > 0 ? size - 1 : 0] = 0;
    check_password(strdup(line + strlen("PASS ")));
}

static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
#define CASE(name)                                                                                 \
    { #name, name }
    CASE(heap),   CASE(frame),     CASE(global),      CASE(thread),     CASE(mapping),
    CASE(stream), CASE(input),     CASE(environment), CASE(random_key), CASE(named),
    CASE(grown),  CASE(looked_up), CASE(sent),        CASE(kept),       CASE(leaked),
    CASE(jumped), CASE(neighbour), CASE(received),
};

int main(int argc, char **argv) {
    for (size_t i = 0; argc == 2 && i < sizeof cases / sizeof *cases; i++) {
        if (!strcmp(argv[1], cases[i].name)) {
            cases[i].run();
            return 0;
        }
    }
    fputs("holders: no such case\n", stderr);
    return 3;
}

// NOLINTEND(clang-analyzer-unix.Malloc, clang-analyzer-core.NonNullParamChecker)
