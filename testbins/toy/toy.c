// Built with: cc @compile_flags.txt -shared -fPIC -Wl,-soname,libtoy.so
// Leaves keys where real libraries do: in the heap, the stack, globals, stdio and registers.
#include "toy.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define KEEP(pointer) __asm__ volatile("" : : "r"(pointer) : "memory")

static _Alignas(4096) char remembered[4096];
static const void *exit_key;
static pthread_key_t signing_slot, freeing_slot;
static volatile long calls; // A function that touches no memory would get no gate.

static __attribute__((noinline)) char *new_buffer(size_t size) {
    char *buffer = malloc(size);
    KEEP(buffer);
    return buffer;
}

void *toy_load(const char *path) {
    void *key = malloc(TOY_KEY_SIZE);
    int file = open(path, O_RDONLY);
    if (read(file, key, TOY_KEY_SIZE) != TOY_KEY_SIZE)
        abort();
    close(file);
    return key;
}

void *toy_load_aligned(const void *key, size_t alignment) {
    void *copy;
    if (posix_memalign(&copy, alignment, TOY_KEY_SIZE) != 0)
        return NULL;
    return memcpy(copy, key, TOY_KEY_SIZE);
}

void *toy_load_stream(const char *path, void (*while_open)(void)) {
    void *key = malloc(TOY_KEY_SIZE);
    FILE *file = fopen(path, "r");
    if (!file || fread(key, TOY_KEY_SIZE, 1, file) != 1)
        abort();
    while_open();
    fclose(file);
    return key;
}

void toy_read_with_own_buffer(const void *key, const char *path) {
    char *buffer = toy_expand(key, BUFSIZ);
    FILE *file = fopen(path, "r");
    if (!file || setvbuf(file, buffer, _IOFBF, BUFSIZ) != 0 || fgetc(file) == EOF)
        abort();
    fclose(file);
    free(buffer);
}

void *toy_expand(const void *key, size_t size) {
    char *buffer = new_buffer(size);
    for (size_t i = 0; buffer && i < size; i++)
        buffer[i] = ((const char *)key)[i % TOY_KEY_SIZE];
    return buffer;
}

char *toy_describe(size_t size) {
    char *buffer = new_buffer(size);
    snprintf(buffer, size, "toy");
    return buffer;
}

void *toy_resize(void *object, size_t size) {
    return realloc(object, size);
}

void toy_free(void *object) {
    free(object);
}

const void *toy_remember(const void *key) {
    return memcpy(remembered, key, TOY_KEY_SIZE);
}

void toy_keep_for_thread(const void *key) {
    pthread_setspecific(freeing_slot, toy_expand(key, TOY_KEY_SIZE));
}

// The key stays in general and vector registers, and on the stack, during and after the loop.
uint64_t toy_sign(const void *key, uint64_t rounds) {
    uint64_t copy[TOY_KEY_SIZE / 8];
    uint64_t sum = 0;
    memcpy(copy, key, sizeof copy);
    __asm__ volatile(".irp r, rcx, rdx, rsi, rdi, r8, r9, r10, r11\n mov (%2), %%\\r\n .endr\n"
                     ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n"
                     "vmovdqu (%2), %%ymm\\n\n .endr\n"
                     "1: vmovq %%xmm9, %%r8\n add %%r8, %0\n imul %%r9, %0\n rol $7, %0\n"
                     "dec %1\n jnz 1b"
                     : "+&r"(sum), "+&r"(rounds)
                     : "r"(copy)
                     : "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "memory");
    return sum;
}

void toy_call(const void *key, toy_callback *callback) {
    char copy[TOY_KEY_SIZE];
    callback(memcpy(copy, key, sizeof copy));
    KEEP(copy);
}

void toy_lend(const void *key, toy_callback *callback) {
    char copy[2 * TOY_KEY_SIZE];
    callback(memcpy(copy, key, TOY_KEY_SIZE));
    KEEP(copy);
}

static __attribute__((noipa)) uint64_t count_up(void (*hook)(void)) {
    volatile uint64_t count = 0;
    while (count < 1000)
        count++;
    if (hook)
        hook();
    return count;
}

uint64_t toy_sign_around(const void *key, void (*hook)(void)) {
    char copy[TOY_KEY_SIZE];
    KEEP(memcpy(copy, key, sizeof copy));
    uint64_t count = count_up(hook);
    return toy_sign(copy, 1) + count;
}

void toy_sleep(const void *key, volatile int *sleeping) {
    char copy[TOY_KEY_SIZE];
    KEEP(memcpy(copy, key, sizeof copy));
    for (*sleeping = gettid();;)
        pause();
}

long toy_twelve(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j,
                long k, long l) {
    long digits[] = {a, b, c, d, e, f, g, h, i, j, k, l};
    long number = 0;
    for (int n = 0; n < 12; n++)
        number = number * 16 + digits[n];
    return number;
}

double toy_variadic(int pairs, ...) {
    va_list arguments;
    va_start(arguments, pairs);
    double sum = 0;
    for (int i = 1; i <= pairs; i++) {
        sum += (double)(i * va_arg(arguments, long));
        sum += i * va_arg(arguments, double);
    }
    va_end(arguments);
    return sum;
}

struct toy_pair toy_pair(long whole, double fraction) {
    calls++;
    return (struct toy_pair){whole + 1, fraction / 2};
}

struct toy_block toy_reverse(struct toy_block block) {
    struct toy_block reversed;
    for (int i = 0; i < 40; i++)
        reversed.words[i] = block.words[39 - i];
    return reversed;
}

__int128 toy_multiply(long a, long b) {
    calls++;
    return (__int128)a * b;
}

long double toy_third(long double value) {
    return value / 3;
}

static uint64_t sign_privately(const void *key, uint64_t rounds) {
    return toy_sign(key, rounds) + 1;
}

toy_signer *toy_exported_signer(void) {
    return toy_sign;
}

toy_signer *toy_private_signer(void) {
    return sign_privately;
}

void (*toy_deallocator(void))(void *) {
    return free;
}

static void sign_in_exit_handler(void) {
    printf("exit-handler=%lu\n", toy_sign(exit_key, 1));
}

static void sign_in_thread_destructor(void *key) {
    printf("thread-destructor=%lu\n", toy_sign(key, 2));
}

void toy_sign_at_exit(const void *key) {
    exit_key = key;
    atexit(sign_in_exit_handler);
    pthread_setspecific(signing_slot, key);
}

int toy_was_constructed(void) {
    return remembered[TOY_KEY_SIZE];
}

__attribute__((constructor)) static void construct(void) {
    remembered[TOY_KEY_SIZE] = 1;
    pthread_key_create(&signing_slot, sign_in_thread_destructor);
    pthread_key_create(&freeing_slot, free);
}

__attribute__((destructor)) static void destruct(void) {
    if (exit_key)
        printf("destructor=%lu\n", toy_sign(exit_key, 3));
}
