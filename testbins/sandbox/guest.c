// Built with: cc @compile_flags.txt -shared -fPIC -Wl,-soname,libguest.so guest.c
// The library that `host.c` and `victim.c` run in the sandbox. See `guest.h`.
#include "guest.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct state {
    struct stream *stream;
    unsigned total;
};

static unsigned *sums;

int guest_open(struct stream *stream) {
    stream->state = stream->allocate(stream->context, sizeof *stream->state);
    *stream->state = (struct state){stream, 0};
    return 0;
}

int guest_convert(struct stream *stream) {
    if (stream->state->stream != stream)
        return -1;
    for (; stream->input_size && stream->output_size; stream->input_size--, stream->output_size--) {
        stream->state->total = stream->state->total * 31 + *stream->input;
        *stream->output++ = *stream->input++ ^ 0x5a;
    }
    return 0;
}

unsigned guest_close(struct stream *stream) {
    unsigned total = stream->state->total;
    stream->release(stream->context, stream->state);
    return total;
}

unsigned guest_sum(const void *bytes, size_t size) {
    unsigned sum = 0;
    for (size_t i = 0; i < size; i++)
        sum = sum * 33 + ((const unsigned char *)bytes)[i];
    if (sums)
        ++*sums;
    return sum;
}

void guest_count_in(unsigned *counter) {
    sums = counter;
}

long guest_many(long a, long b, long c, long d, long e, long f, long g, double x, long *out) {
    *out = g * 1000 + (long)x;
    return a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f;
}

long guest_add(int count, ...) {
    va_list numbers;
    va_start(numbers, count);
    long sum = 0;
    while (count--)
        sum = sum * 3 + va_arg(numbers, long);
    va_end(numbers);
    return sum;
}

long guest_call(long (*callback)(long, void *), long number, void *context) {
    return callback(number, context) + 1;
}

long guest_tail_call(long (*callback)(long, void *), long number, void *context) {
    return callback(number, context);
}

long guest_call_many(long (*callback)(long, long, long, long, long, long, long, double)) {
    return callback(1, 2, 3, 4, 5, 6, 7, 8.5) + 1;
}

long guest_call_import(long number) {
    return host_twice(number) + 1;
}

long guest_read(int file, void *bytes, size_t size) {
    return read(file, bytes, size) + 1;
}

long guest_spin(const volatile int *stop) {
    while (!*stop) {
    }
    return *stop;
}

void guest_jump(jmp_buf target) {
    longjmp(target, 5);
}

long guest_catch_jump(void (*callback)(jmp_buf)) {
    jmp_buf here;
    if (setjmp(here))
        return 7;
    callback(here);
    return 0;
}

struct job {
    const void *bytes;
    size_t size;
    unsigned sum;
};

static void *work(void *argument) {
    struct job *job = argument;
    job->sum = guest_sum(job->bytes, job->size);
    return NULL;
}

unsigned guest_sum_in_thread(const void *bytes, size_t size) {
    struct job job = {bytes, size, 0};
    pthread_t thread;
    pthread_create(&thread, NULL, work, &job);
    pthread_join(thread, NULL);
    return job.sum;
}

char *guest_copy(const char *text) {
    return strdup(text);
}

char *guest_grow(char *text) {
    size_t length = strlen(text);
    char *grown = realloc(text, length + 100000);
    memcpy(grown + length, "!", 2);
    return grown;
}

void guest_exit(int status) {
    exit(status);
}

void guest_peek(const char *buffer, intptr_t distance, char *out, size_t size) {
    memcpy(out, buffer + distance, size);
}

void guest_poke(char *buffer, intptr_t distance) {
    buffer[distance] = '!';
}

static int has_run(const volatile char *bytes, size_t size, int byte) {
    size_t run = 0;
    for (size_t i = 0; i < size && run < 16; i++)
        run = bytes[i] == byte ? run + 1 : 0; // NOLINT: reading what was left there is the bug.
    return run == 16;
}

int guest_finds(int byte) {
    const char *frame = __builtin_frame_address(0);
    char *volatile fresh = malloc(3000);
    int found = has_run(fresh, 3000, byte) | has_run(frame - 4096, 4096 + 512, byte) << 1;
    free(fresh);
    return found;
}
