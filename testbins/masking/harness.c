// `PROGRAM CASE SECRETS REQUESTS [ROUNDS [threaded]]` answers each request on standard output.
//
// A request is three 32-bit sizes and then its input; its key and text are the next bytes of
// SECRETS. An answer is a size and its bytes. With ROUNDS, each operation is repeated that often,
// and its mean time in nanoseconds goes to standard error. `threaded` first starts an idle thread.
#include "harness.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

// Libraries build tables for a point that they have met a few times.
enum { WARM_UP_ROUNDS = 3 };

static int is_repeating;

void require(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "failed: %s\n", what);
        exit(1);
    }
}

void *allocated(void *object) {
    require(object != NULL, "an allocation");
    return object;
}

// Some answers are secret, so none goes through a stream's buffer.
void answer(const void *bytes, size_t size) {
    if (is_repeating)
        return;
    uint32_t header = size;
    REQUIRE(write(STDOUT_FILENO, &header, sizeof header) == sizeof header);
    REQUIRE(write(STDOUT_FILENO, bytes, size) == (ssize_t)size);
}

static struct bytes read_secret(int file, size_t size) {
    struct bytes secret = {allocated(malloc(size + 1)), size};
    REQUIRE(read(file, secret.data, size) == (ssize_t)size);
    return secret;
}

static void free_secret(struct bytes secret) {
    explicit_bzero(secret.data, secret.size);
    free(secret.data);
}

static long long cpu_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void serve(const struct operation *operation, const struct request *request, long rounds) {
    void *loaded = operation->load ? operation->load(request->key) : NULL;
    long first = rounds ? -WARM_UP_ROUNDS : -1;
    long long start = 0;
    for (long round = first; round < rounds; round++) {
        is_repeating = round != first;
        if (round == 0)
            start = cpu_nanoseconds();
        operation->apply(request, loaded);
    }
    if (rounds)
        fprintf(stderr, "%lld\n", (cpu_nanoseconds() - start) / rounds);
    if (operation->unload)
        operation->unload(loaded);
}

static void *idle(void *unused) {
    pause();
    return unused;
}

int main(int count, char **words) {
    require(count >= 4, "usage: PROGRAM CASE SECRETS REQUESTS [ROUNDS [threaded]]");
    const struct operation *operation = operations;
    while (operation->name && strcmp(operation->name, words[1]) != 0)
        operation++;
    require(operation->name != NULL, "finding the case");
    int secrets = open(words[2], O_RDONLY);
    FILE *requests = fopen(words[3], "rb");
    require(secrets >= 0 && requests, "opening the files");
    long rounds = count > 4 ? strtol(words[4], NULL, 10) : 0;
    pthread_t thread;
    if (count > 5)
        REQUIRE(pthread_create(&thread, NULL, idle, NULL) == 0);

    for (uint32_t sizes[3]; fread(sizes, sizeof sizes, 1, requests) == 1;) {
        struct request request;
        request.key = read_secret(secrets, sizes[0]);
        request.text = read_secret(secrets, sizes[1]);
        request.input = (struct bytes){allocated(malloc(sizes[2] + 1UL)), sizes[2]};
        request.output = allocated(malloc(sizes[1] + 1UL));
        REQUIRE(fread(request.input.data, 1, sizes[2], requests) == sizes[2]);
        serve(operation, &request, rounds);
        free_secret(request.key);
        free_secret(request.text);
        free(request.input.data);
        free(request.output);
    }
    fclose(requests);
    return 0;
}
