// Built with: cc @compile_flags.txt host.c libguest.so
// Uses `guest.c` as it is meant to be used. Takes a size and the names of the cases; stock and
// sandboxed must print the same, at sizes that no workload had.
#include "guest.h"

#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define CASE static __attribute__((noinline)) void

enum { BUFFER = 20000 };

static size_t size;
// No library is ever lent this, so code that reads it has the program's rights.
static long *own;

static void fill(unsigned char *bytes, size_t count) {
    for (size_t i = 0; i < count; i++)
        bytes[i] = i * 7 + 1;
}

static void show(const char *name, long value) {
    printf("%s=%ld\n", name, value);
}

static long checksum(const unsigned char *bytes, size_t count) {
    long sum = 0;
    while (count--)
        sum += bytes[count] * (long)(count + 1);
    return sum;
}

static void *allocate(void *context, size_t bytes) {
    *(long *)context += *own;
    return calloc(1, bytes);
}

static void release(void *context, void *object) {
    *(long *)context += *own;
    free(object);
}

static inline long convert(struct stream *stream, unsigned char *input, unsigned char *output) {
    long calls = 0;
    *stream = (struct stream){.allocate = allocate, .release = release, .context = &calls};
    fill(input, size);
    guest_open(stream);
    for (size_t done = 0; done < size; done += 1000) {
        stream->input = input + done;
        stream->output = output + done;
        stream->input_size = stream->output_size = size - done < 1000 ? size - done : 1000;
        if (guest_convert(stream) != 0)
            exit(3);
    }
    return guest_close(stream) + checksum(output, size) + calls;
}

CASE heap(void) {
    struct stream *stream = malloc(sizeof *stream);
    unsigned char *input = malloc(size), *output = aligned_alloc(256, size);
    show("heap", convert(stream, input, output));
    free(stream), free(input), free(output);
}

CASE stack(void) {
    struct stream stream;
    unsigned char input[BUFFER], output[BUFFER];
    show("stack", convert(&stream, input, output));
}

CASE shapes(void) {
    unsigned char varying[size], aligned[BUFFER] __attribute__((aligned(64)));
    fill(varying, size), fill(aligned, size);
    show("varying", guest_sum(varying, size));
    show("aligned", guest_sum(aligned, size));
    unsigned char *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    fill(mapped, size);
    show("mapped", guest_sum(mapped, size));
}

CASE retained(void) {
    unsigned counter = 0;
    guest_count_in(&counter);
    guest_sum("abc", 3), guest_sum("de", 2);
    guest_count_in(NULL);
    show("counter", counter);
}

CASE arguments(void) {
    long out;
    show("many", guest_many(1, 2, 3, 4, 5, 6, 7, 8.0, &out));
    show("out", out);
    show("variadic", size > 1000 ? guest_add(11, 1L, 2L, 3L, 4L, 5L, 6L, 7L, 8L, 9L, 10L, 11L)
                                 : guest_add(2, 1L, 2L));
}

static long descend(long depth, void *total) {
    unsigned char local[40];
    fill(local, sizeof local);
    *(long *)total += *own + guest_sum(local, sizeof local);
    return depth ? (depth % 2 ? guest_call : guest_tail_call)(descend, depth - 1, total) : 0;
}

static long weigh(long a, long b, long c, long d, long e, long f, long g, double x) {
    return a + b * c + d * e + f * g + (long)(x * 2) + *own;
}

long host_twice(long number) {
    return 2 * number + *own;
}

CASE callbacks(void) {
    long total = 0;
    show("depth", guest_call(descend, (long)size / 20, &total));
    show("total", total);
    show("weighed", guest_call_many(weigh));
    show("import", guest_call_import(4));
}

CASE kernel(void) {
    unsigned char bytes[BUFFER];
    fill(bytes, size);
    show("read", guest_read(open("/dev/zero", O_RDONLY), bytes, size / 2));
    show("bytes", checksum(bytes, size));
}

CASE ownership(void) {
    char *copy = guest_copy("abc");
    copy = realloc(copy, 5000);
    show("copied", !strcmp(copy, "abc") && malloc_usable_size(copy) >= 5000);
    free(copy);
    char *grown = guest_grow(strdup("def"));
    show("grown", !strcmp(grown, "def!"));
    free(grown);
}

static volatile int *stop;
static volatile long *ticks;

static void on_alarm(int number) {
    (void)number;
    *ticks += *own + guest_sum("a", 1) - 'a';
    *stop = 9;
}

static inline void tick(int flags, long microseconds) {
    volatile long count = 0;
    volatile int stopped = 0;
    ticks = &count, stop = &stopped;
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm, .sa_flags = flags}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, microseconds}, {0, microseconds}}, NULL);
    long spun = guest_spin(&stopped), wrong = 0;
    // Many of these signals arrive in the middle of a gate.
    for (unsigned char bytes[8] = {1, 2}; count < (long)size / 20 * *own;)
        wrong += guest_sum(bytes, 2) != 35;
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    show(flags ? "alternate" : "signals", spun + wrong);
}

CASE signals(void) {
    long microseconds = size > 1000 ? 500 : 100000;
    tick(0, microseconds);
    sigaltstack(&(stack_t){.ss_sp = malloc(100000), .ss_size = 100000}, NULL);
    tick(SA_ONSTACK, microseconds);
}

static jmp_buf outer;

static long jump_out(long number, void *context) {
    (void)context;
    longjmp(outer, (int)(number + *own));
}

static void jump_in(jmp_buf target) {
    longjmp(target, 1);
}

static void jump_within(jmp_buf target) {
    guest_jump(target);
}

CASE jumps(void) {
    static long sum;
    for (volatile size_t round = 0; round < size; round++) {
        jmp_buf local;
        if (!setjmp(outer))
            guest_call(jump_out, 1, NULL);
        if (!setjmp(local))
            guest_jump(local);
        sum += guest_catch_jump(jump_in) + guest_catch_jump(jump_within) + *own;
    }
    show("jumps", sum);
}

static void *in_thread(void *result) {
    struct stream stream;
    unsigned char input[BUFFER], output[BUFFER];
    *(long *)result = convert(&stream, input, output);
    return NULL;
}

static long end_thread(long number, void *context) {
    (void)context;
    pthread_exit((void *)(number + *own));
}

static void *ending(void *unused) {
    return (void *)guest_call(end_thread, 1, unused);
}

CASE threads(void) {
    long results[4], sum = 0;
    pthread_t ids[4];
    for (size_t round = 0; round < size / 500 + 1; round++) {
        for (int i = 0; i < 4; i++)
            pthread_create(&ids[i], NULL, in_thread, &results[i]);
        for (int i = 0; i < 4; i++)
            sum += pthread_join(ids[i], NULL) + results[i];
    }
    show("threads", sum);
    void *ended;
    pthread_create(ids, NULL, ending, NULL);
    pthread_join(ids[0], &ended);
    show("ended", (long)ended);
    unsigned char *bytes = malloc(size);
    fill(bytes, size);
    show("its-own", guest_sum_in_thread(bytes, size));
    free(bytes);
}

static void at_end(void) {
    show("at-end", *own);
}

CASE processes(void) {
    int status;
    fflush(stdout);
    if (!fork()) {
        atexit(at_end);
        guest_exit((int)guest_sum("\1", 1));
    }
    wait(&status);
    show("status", status);
    pthread_attr_t attributes;
    size_t bytes;
    pthread_getattr_np(pthread_self(), &attributes);
    pthread_attr_getstacksize(&attributes, &bytes);
    show("stack-megabytes", (long)((bytes + 500000) >> 20));
}

// No workload runs this, but it hands memory over as the others do.
CASE unseen(void) {
    struct stream *stream = calloc(1, sizeof *stream);
    unsigned char *input = malloc(size), output[BUFFER];
    show("unseen", convert(stream, input, output));
    free(stream), free(input);
}

int main(int count, char **words) {
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
#define NAMED(name) {#name, name}
        NAMED(heap),      NAMED(stack),     NAMED(shapes),    NAMED(retained), NAMED(arguments),
        NAMED(callbacks), NAMED(kernel),    NAMED(ownership), NAMED(signals),  NAMED(jumps),
        NAMED(threads),   NAMED(processes), NAMED(unseen),
    };
    own = malloc(sizeof *own);
    *own = 3;
    size = strtoul(words[1], NULL, 10);
    for (int i = 2; i < count; i++)
        for (size_t j = 0; j < sizeof cases / sizeof *cases; j++)
            if (!strcmp(words[i], cases[j].name))
                cases[j].run();
    return 0;
}
