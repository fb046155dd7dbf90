// Built with: cc @compile_flags.txt uses_main.c uses.c probe.c libtoy.so
// Runs the use that $USE names: in the library, in a callback, or outside the domain.
#include "uses.h"

#include <pthread.h>
#include <string.h>

static void *area;
static __thread int number = -1;
static void (*run)(void);

static const char *use(void) {
    return getenv("USE") ?: "";
}

static void in_library(void) {
    use_in_library(use(), area, number);
}

static void in_program(void) {
    use_in_program(use(), area, number);
}

static void called_back(void *other_area) {
    (void)other_area;
    in_program();
}

static void in_callback(void) {
    with_area(called_back);
}

static void *run_thread(void *thread) {
    number = (int)(long)thread;
    run();
    return NULL;
}

static void run_all(void *given) {
    area = given;
    fact("masked", (long)area < 0);
    if (run == in_program)
        run_in_thread(run_thread);
    run();
    if (strcmp(use(), "threads") != 0)
        return;
    pthread_t threads[THREADS];
    for (long i = 0; i < THREADS; i++)
        REQUIRE(!pthread_create(&threads[i], NULL, run_thread, (void *)i));
    for (long i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    run_thread((void *)THREADS);
}

static void library(void) {
    run = in_library;
    with_area(run_all);
}

static void callback(void) {
    run = in_callback;
    with_area(run_all);
}

static void outside(void) {
    run = in_program;
    with_area(run_all);
}

const struct test_case cases[] = {
    {"library", library}, {"callback", callback}, {"outside", outside}, {0}};
