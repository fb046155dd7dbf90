// Built with: cc @compile_flags.txt missed.c probe.c libtoy.so
// Uses the library's secrets itself, in ways that no trace of the library can know.
#include "probe.h"

#include <pthread.h>
#include <string.h>
#include <unistd.h>

#define APART __attribute__((noipa))

enum { THREADS = 4, ROUNDS = 200 };

static volatile size_t key_size = TOY_KEY_SIZE;
static volatile long counters[2];

static APART long add_ends(const volatile unsigned char *bytes) {
    long sum = bytes[0] + bytes[TOY_KEY_SIZE - 1];
    fact("open-between", is_readable(key));
    return sum;
}

static APART long add_all(const volatile unsigned char *bytes) {
    long sum = 0;
    for (size_t i = key_size; i; i--)
        sum += bytes[i - 1];
    return sum;
}

// Mostly accesses to the secret, and calls to nothing but the C library.
static APART long add_dense(const volatile unsigned char *bytes) {
    return (getpid() > 0) + bytes[1] + bytes[2] + bytes[3];
}

static APART long first_of_copy(const void *bytes) {
    unsigned char copy[TOY_KEY_SIZE];
    memcpy(copy, bytes, key_size);
    return *(volatile unsigned char *)copy;
}

static void use_in_callback(const void *copy) {
    (void)copy;
    fact("in-callback", add_all(toy_remember(key)));
}

static void *use_in_thread(void *unused) {
    for (int i = 0; i < ROUNDS; i++) {
        __atomic_add_fetch(&counters[0], add_all(key), __ATOMIC_RELAXED);
        __atomic_add_fetch(&counters[1], is_readable(key), __ATOMIC_RELAXED);
    }
    return unused;
}

static void use(void) {
    fact("ends", add_ends(key));
    fact("all", add_all(key));
    fact("dense", add_dense(key));
    fact("copied", first_of_copy(key));
    fact("global", first_of_copy(toy_remember(key)));
    toy_call(key, use_in_callback);
    fact("unseen", (long)toy_private_signer()(key, 1));
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        REQUIRE(pthread_create(&threads[i], NULL, use_in_thread, NULL) == 0);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    fact("threads", counters[0]);
    fact("open-in-threads", counters[1]);
}

// The same `memcpy`, from another caller.
static void parse(void) {
    char field[TOY_KEY_SIZE];
    memcpy(field, key, key_size);
    fact("pieces", pieces_in(field, sizeof field));
}

const struct test_case cases[] = {{"use", use}, {"parse", parse}, {0}};
