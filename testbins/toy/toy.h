// A key library small enough to trace in a second. `toy.toml` is its model.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { TOY_KEY_SIZE = 32 };

// Keys and other secrets. The result of `toy_sign` is public.
void *toy_load(const char *path);
void *toy_load_aligned(const void *key, size_t alignment);
void *toy_load_stream(const char *path, void (*while_open)(void));
void toy_read_with_own_buffer(const void *key, const char *path);
void *toy_expand(const void *key, size_t size);
void *toy_resize(void *object, size_t size);
void toy_free(void *object);
const void *toy_remember(const void *key);
void toy_keep_for_thread(const void *key);
uint64_t toy_sign(const void *key, uint64_t rounds);

// Allocated by the same helper as the result of `toy_expand`, for the program to read.
char *toy_describe(size_t size);

// These call back, or sleep until cancelled, with a copy of the key on the library's stack.
typedef void toy_callback(const void *copy);
void toy_call(const void *key, toy_callback *callback);
void toy_sleep(const void *key, volatile int *sleeping);

// The driver traces these two. The first is `toy_call`. The second signs, and meanwhile runs a long
// helper that needs no secret and calls `hook`, which in the driver is NULL.
void toy_lend(const void *key, toy_callback *callback);
uint64_t toy_sign_around(const void *key, void (*hook)(void));

// Calling conventions.
struct toy_pair {
    long whole;
    double fraction;
};
struct toy_block {
    long words[40];
};
long toy_twelve(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j,
                long k, long l);
double toy_variadic(int pairs, ...);
struct toy_pair toy_pair(long whole, double fraction);
struct toy_block toy_reverse(struct toy_block block);
__int128 toy_multiply(long a, long b);
long double toy_third(long double value);

// Pointers to an exported function, to a private one, and to the C library's `free`.
typedef uint64_t toy_signer(const void *key, uint64_t rounds);
toy_signer *toy_exported_signer(void);
toy_signer *toy_private_signer(void);
void (*toy_deallocator(void))(void *);

// Prints signatures from an exit handler, a thread's destructor and the library's destructor.
void toy_sign_at_exit(const void *key);
int toy_was_constructed(void);

#ifdef __cplusplus
}
#endif
