// Built with: cc @compile_flags.txt processes.c driver.c
// Threads share a heap. A child has its own, although the aliases are shared mappings.
#include "driver.h"

#include <pthread.h>
#include <spawn.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static const size_t sizes[] = {24, 1000, 70000, 2 * LARGE};
static char *objects[COUNT(sizes)];

static _Atomic(size_t *) exchanged[64];
static atomic_long rounds;
static atomic_bool is_over;

// Each object starts with its size, and is freed by whichever thread takes it next.
static void *churn(void *seed) {
    for (unsigned state = (uintptr_t)seed; !is_over; rounds++) {
        size_t size = sizeof size + rand_r(&state) % (rounds % 500 ? 300 : 2 * LARGE);
        size_t *object = (size_t *)filled(size, (int)size);
        *object = size;
        object = atomic_exchange(&exchanged[rand_r(&state) % COUNT(exchanged)], object);
        REQUIRE(!object || holds_only(object + 1, *object - sizeof size, (int)*object));
        free(object);
    }
    return NULL;
}

static void among_threads(void (*work)(void)) {
    pthread_t others[3];
    for (size_t i = 0; i < COUNT(others); i++)
        REQUIRE(pthread_create(&others[i], NULL, churn, (void *)i) == 0);
    work();
    is_over = true;
    for (size_t i = 0; i < COUNT(others); i++)
        pthread_join(others[i], NULL);
}

static void wait_for_rounds(void) {
    while (rounds < 100000)
        usleep(1000);
}

static void threads(void) {
    among_threads(wait_for_rounds);
    fact("finished", 1);
}

static void fill_all(int byte) {
    for (size_t i = 0; i < COUNT(sizes); i++)
        objects[i] = objects[i] ? memset(objects[i], byte, sizes[i]) : filled(sizes[i], byte);
}

static bool all_hold(int byte) {
    bool holds = true;
    for (size_t i = 0; i < COUNT(sizes); i++)
        holds &= holds_only(objects[i], sizes[i], byte);
    return holds;
}

static bool succeeds(pid_t child) {
    int status;
    return waitpid(child, &status, 0) == child && status == 0;
}

// Both sides write at once, and the child looks only when the parent has.
static bool stays_apart(pid_t (*split)(void), int generations) {
    int ends[2];
    char byte = 0;
    fill_all('b');
    REQUIRE(pipe(ends) == 0);
    pid_t child = split();
    if (!child) {
        REQUIRE(read(ends[0], &byte, 1) == 1 && all_hold('b'));
        fill_all('c');
        for (size_t i = 0; i < COUNT(sizes); i++) {
            free(objects[i]);
            objects[i] = filled(sizes[i], 'c');
        }
        _exit(generations > 1 && !stays_apart(split, generations - 1));
    }
    fill_all('p');
    REQUIRE(write(ends[1], &byte, 1) == 1 && close(ends[0]) == 0 && close(ends[1]) == 0);
    return succeeds(child) && all_hold('p');
}

static void forks(void) {
    fact("finished", stays_apart(fork, 3));
}

static void forks_without_handlers(void) {
    fact("finished", stays_apart(_Fork, 2));
}

static void forks_without_descriptors(void) {
    fill_all('b');
    closefrom(3);
    forks();
}

static void scribble(void) {
    free(filled(100, 1));
    memset(objects[0], 'b', sizes[0]);
}

static void forks_with_handlers(void) {
    pthread_atfork(scribble, scribble, scribble);
    forks();
}

static void fork_often(void) {
    bool is_apart = true;
    for (int i = 0; i < 20; i++)
        is_apart &= stays_apart(fork, 1);
    fact("finished", is_apart);
}

static void forks_among_threads(void) {
    among_threads(fork_often);
}

// `daemon` forks inside the C library. The process that calls it ends, and the heap must not.
static void daemonises(void) {
    fill_all('b');
    pid_t parent = getpid();
    REQUIRE(daemon(1, 1) == 0 && getpid() != parent && all_hold('b'));
    forks();
}

static void spawns(void) {
    char *words[] = {hidden(strdup("/bin/true")), NULL};
    fill_all('b');
    pid_t child;
    REQUIRE(posix_spawn(&child, words[0], NULL, NULL, words, environ) == 0 && succeeds(child));
    child = vfork(); // NOLINT(clang-analyzer-security.insecureAPI.vfork)
    if (!child) {
        execv(words[0], words);
        _exit(1);
    }
    REQUIRE(succeeds(child) && system(words[0]) == 0); // NOLINT(cert-env33-c)
    free(words[0]);
    fact("finished", all_hold('b'));
}

static void *overflow_now(void *unused) {
    overflow();
    return unused;
}

static void overflows_in_thread(void) {
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, overflow_now, NULL) == 0);
    pthread_join(thread, NULL);
}

static void overflows_in_child(void) {
    pid_t child = fork();
    int status;
    if (!child)
        overflow();
    else if (waitpid(child, &status, 0) == child && WIFSIGNALED(status))
        raise(WTERMSIG(status));
}

const struct test_case cases[] = {
    {"threads", threads},
    {"forks", forks},
    {"forks-without-handlers", forks_without_handlers},
    {"forks-without-descriptors", forks_without_descriptors},
    {"forks-with-handlers", forks_with_handlers},
    {"forks-among-threads", forks_among_threads},
    {"daemonises", daemonises},
    {"spawns", spawns},
    {"overflows-in-thread", overflows_in_thread},
    {"overflows-in-child", overflows_in_child},
    {0},
};
