// Built with: cc @compile_flags.txt -Wl,-z,lazy host.c inspect.c obstacles.c libvectors.so
// `host STEP,STEP...` takes the steps in order, in a folder that holds a `key`, then uses lazy
// binding and protection keys and prints facts as `name=value` lines. A step is `threads`,
// `enter-gate`, an obstacle, or the path of a build of the toy library to load.
#include "host.h"
#include "../toy/toy.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { KEYS = 16, THREADS = 3 };

static void *toy;
static void *secret;
static int own_key;
static void *own_page;

static pthread_t threads[THREADS];
static int thread_count;
static atomic_int started;
static atomic_bool finished;

static void fact(const char *name, long value) {
    printf("%s=%ld\n", name, value);
}

// The kernel honours protection keys, and fails where the program would fault.
static bool is_readable(const void *address) {
    int ends[2];
    REQUIRE(pipe(ends) == 0);
    bool readable = write(ends[1], address, 1) == 1;
    close(ends[0]);
    close(ends[1]);
    return readable;
}

__attribute__((target("avx"))) static void bind_wide(void) {
    REQUIRE(weigh_wide(1, 10, 100, 1000, (wide){1, 2, 3, 4}, (wide){4, 3, 2, 1}) == 4664);
}

static void bind_lazily(void) {
    REQUIRE(weigh(1, 2, 3, 4, 5, 6, 7, 8) == 204);
    if (__builtin_cpu_supports("avx"))
        bind_wide();
}

static void use_own_key(void) {
    for (int rights = 0; rights < 4; rights++)
        REQUIRE(pkey_set(own_key, rights) == 0 && pkey_get(own_key) == rights);
}

// The first thread keeps to `pkey_set`. Under LD_BIND_NOT, every call goes through the binder.
static void *work(void *unused) {
    bool binds = started++ > 0;
    while (!finished)
        binds ? bind_lazily() : use_own_key();
    return unused;
}

static void start_threads(void) {
    for (; thread_count < THREADS; thread_count++)
        REQUIRE(pthread_create(&threads[thread_count], NULL, work, NULL) == 0);
    while (started < THREADS)
        sched_yield();
}

static void load(const char *path) {
    void *library = dlopen(path, RTLD_LAZY);
    REQUIRE(library);
    void *loaded = ((__typeof__(&toy_load))dlsym(library, "toy_load"))("key");
    fact(toy ? "second-readable" : "readable", is_readable(loaded));
    if (!toy) {
        toy = library;
        secret = loaded;
    }
}

// Calls each WRPKRU in the runtime's replacement for libc's, asking for every key to be opened.
static void enter_gate(void) {
    const char *range = getenv("GATE");
    uintptr_t start;
    size_t size;
    REQUIRE(range && sscanf(range, "%lx %zx", &start, &size) == 2);
    const uint8_t *gate = (const uint8_t *)code_of("libharden-rt").bias + start;
    long tried = 0;
    long trapped = 0;
    for (const uint8_t *at = gate; at < gate + size; at++) {
        if (!is_wrpkru(at))
            continue;
        if (fork() == 0)
            __asm__ volatile("jmp *%0" : : "r"(at), "a"(0), "c"(0), "d"(0));
        int status;
        REQUIRE(wait(&status) > 0);
        tried++;
        trapped += WIFSIGNALED(status) && WTERMSIG(status) == SIGILL;
    }
    fact("tried", tried);
    fact("trapped", trapped);
}

static void set_every_key(unsigned rights) {
    for (int key = 1; key < KEYS; key++)
        REQUIRE(pkey_set(key, rights) == 0);
}

static void in_callback(const void *copy) {
    bind_lazily();
    use_own_key();
    // An unchanged `pkey_set` would close the stack that this runs on.
    if (!sequences_in(code_of("libc.so")))
        set_every_key(PKEY_DISABLE_ACCESS);
    fact("callback-reads", is_readable(copy) && is_readable(secret));
}

static void report(void) {
    bind_lazily();
    use_own_key();
    REQUIRE(pkey_set(KEYS, 0) == -1 && errno == EINVAL && pkey_set(-1, 0) == -1);
    REQUIRE(pkey_set(own_key, 4) == -1);
    ((__typeof__(&toy_lend))dlsym(toy, "toy_lend"))(secret, in_callback);
    REQUIRE(!is_readable(own_page));
    set_every_key(0);
    REQUIRE(is_readable(own_page));
    fact("opened", is_readable(secret));

    struct segment libc = code_of("libc.so");
    fact("in-libc", sequences_in(libc));
    fact("in-linker", sequences_in(code_of("ld-linux")));
    fact("writable-code", mappings_with(" rwx"));
    fact("memfd", mappings_with("/memfd:") > 0);
    fact("runtimes", runtime_count());
    fact("far", labs(libc.start - (uint8_t *)dlsym(toy, "toy_load")) > INT32_MAX);
}

int main(int count, char **words) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    own_key = pkey_alloc(0, 0);
    own_page = mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(count == 2 && own_key > 0 && pkey_mprotect(own_page, PAGE, PROT_READ, own_key) == 0);
    for (char *step; (step = strsep(&words[1], ","));) {
        if (!strcmp(step, "threads"))
            start_threads();
        else if (!strcmp(step, "enter-gate"))
            enter_gate();
        else if (!set_up_obstacle(step))
            load(step);
    }
    REQUIRE(toy);
    report();
    finished = true;
    while (thread_count)
        REQUIRE(pthread_join(threads[--thread_count], NULL) == 0);
    return 0;
}
