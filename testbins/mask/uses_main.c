// Built with: cc @compile_flags.txt uses_main.c uses.c probe.c libtoy.so
// Runs the use that $USE names, in the library or in a callback, and prints what it finds.
#include "uses.h"

#include <pthread.h>

static void *area;
static runner *run;
static __thread int number;

static void called_back(const void *copy) {
    (void)copy;
    use_in_program(getenv("USE"), area, number);
}

static void in_callback(const char *name, void *memory, int thread) {
    (void)name, (void)memory;
    number = thread;
    toy_call(key, called_back);
}

static void *run_thread(void *thread) {
    run(getenv("USE"), area, (int)(long)thread);
    return NULL;
}

static void run_all(void) {
    area = toy_expand(key, AREA_SIZE);
    fact("masked", (long)area < 0);
    run_thread((void *)-1L);
    if (!getenv("THREADS"))
        return;
    pthread_t threads[THREADS];
    for (long i = 0; i < THREADS; i++)
        REQUIRE(!pthread_create(&threads[i], NULL, run_thread, (void *)i));
    for (long i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    run_thread((void *)THREADS);
}

static void library(void) {
    run = use_in_library;
    run_all();
}

static void callback(void) {
    run = in_callback;
    run_all();
}

static void outside(void) {
    run = use_in_program;
    run_all();
}

const struct test_case cases[] = {
    {"library", library}, {"callback", callback}, {"outside", outside}, {0}};
