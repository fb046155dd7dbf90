// Built with: cc @compile_flags.txt holding.c probe.c libtoy.so
// What others can read while one thread stays inside the domain, and once it has left.
#include "probe.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 4, CALLS = 500 };

static pthread_barrier_t barrier;
static const void *copy_inside;

static void stay(const void *copy) {
    copy_inside = copy;
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
}

static void *enter(void *unused) {
    toy_lend(key, stay);
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    return unused;
}

static void report_child(const char *name, pid_t child) {
    if (!child)
        _exit(is_readable(key));
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && WIFEXITED(status));
    fact(name, WEXITSTATUS(status));
}

static pid_t fork_without_handlers(void) {
    pid_t child = (pid_t)syscall(SYS_fork);
    if (!child)
        toy_sign(key, 1);
    return child;
}

static void one_inside(void) {
    pthread_t thread;
    pthread_barrier_init(&barrier, NULL, 2);
    REQUIRE(pthread_create(&thread, NULL, enter, NULL) == 0);
    pthread_barrier_wait(&barrier);
    toy_sign(key, 1);
    fact("meanwhile", is_readable(copy_inside));
    report_child("in-child", fork());
    report_child("in-raw-child", fork_without_handlers());
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    fact("afterwards", is_readable(key) || is_readable(copy_inside));
    pthread_barrier_wait(&barrier);
    REQUIRE(pthread_join(thread, NULL) == 0);
}

static void *sign_often(void *sum) {
    for (int i = 0; i < CALLS; i++)
        *(uint64_t *)sum += toy_sign(key, 1 + i % 8) % 1000;
    return NULL;
}

static void all_crossing(void) {
    pthread_t threads[THREADS];
    uint64_t sums[THREADS] = {0};
    for (int i = 0; i < THREADS; i++)
        REQUIRE(pthread_create(&threads[i], NULL, sign_often, &sums[i]) == 0);
    for (int i = 0; i < THREADS; i++)
        REQUIRE(pthread_join(threads[i], NULL) == 0 && sums[i] == sums[0]);
    fact("sum", (long)sums[0]);
    fact("readable", is_readable(key));
}

const struct test_case cases[] = {{"one-inside", one_inside}, {"all-crossing", all_crossing}, {0}};
