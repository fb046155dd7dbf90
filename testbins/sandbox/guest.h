// A library to sandbox. It takes memory in every way that real ones do, and has a planted bug.
#pragma once

#include <setjmp.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// As in zlib, the state keeps the address of its stream, and checks it.
struct stream {
    const unsigned char *input;
    size_t input_size;
    unsigned char *output;
    size_t output_size;
    void *(*allocate)(void *context, size_t size);
    void (*release)(void *context, void *object);
    void *context;
    struct state *state;
};

int guest_open(struct stream *stream);
int guest_convert(struct stream *stream);
unsigned guest_close(struct stream *stream);

unsigned guest_sum(const void *bytes, size_t size);
// Every later sum is counted there.
void guest_count_in(unsigned *counter);
long guest_many(long a, long b, long c, long d, long e, long f, long g, double x, long *out);
long guest_add(int count, ...);
long guest_call(long (*callback)(long, void *), long number, void *context);
long guest_tail_call(long (*callback)(long, void *), long number, void *context);
long guest_call_many(long (*callback)(long, long, long, long, long, long, long, double));
long guest_call_import(long number);
long guest_read(int file, void *bytes, size_t size);
long guest_spin(const volatile int *stop);
void guest_jump(jmp_buf target);
long guest_catch_jump(void (*callback)(jmp_buf));
unsigned guest_sum_in_thread(const void *bytes, size_t size);
char *guest_copy(const char *text);
char *guest_grow(char *text);
void guest_exit(int status);

// The planted bugs: these trust a distance from the buffer.
void guest_peek(const char *buffer, intptr_t distance, char *out, size_t size);
void guest_poke(char *buffer, intptr_t distance);
// Whether its stack or a fresh object holds a run of this byte.
int guest_finds(int byte);

// The program defines this.
long host_twice(long number);

#ifdef __cplusplus
}
#endif
