// Built with: cc @compile_flags.txt heap.c probe.c libtoy.so
// Secrets are unreadable, wiped, fenced, locked and left out of dumps; the rest stays ordinary.
#include "probe.h"

#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

// A callback runs inside the domain, which lets these cases look at protected objects.
static char *subject;
static size_t subject_size;
static long found;

static void count_pieces(const void *copy) {
    (void)copy;
    found = is_readable(subject) ? pieces_in(subject, subject_size) : 0;
}

static long pieces_inside(void *object, size_t size) {
    subject = object;
    subject_size = size;
    toy_call(key, count_pieces);
    return found;
}

static void placement(void) {
    char *text = toy_describe(16);
    REQUIRE(!strcmp(text, "toy"));
    free(text);
    fact("key", is_readable(key));
    fact("same-helper", is_readable(toy_expand(key, 16)));
    fact("large", is_readable((char *)toy_expand(key, 1 << 20) + (1 << 20) - 1));
    fact("global", is_readable(toy_remember(key)));
    bool readable = false;
    for (size_t alignment = 8; alignment <= 1 << 20; alignment *= 2) {
        for (int i = 0; i < 3; i++) {
            void *aligned = toy_load_aligned(key, alignment);
            REQUIRE((uintptr_t)aligned % alignment == 0 && pieces_inside(aligned, 32) == 4);
            readable |= is_readable(aligned);
        }
    }
    fact("aligned", readable);
}

static void wiping(void) {
    long pieces = 0;
    for (size_t size = 64; size < 1 << 20; size *= 3) {
        void *object = toy_expand(key, size);
        REQUIRE(pieces_inside(object, size) == (long)size / 8);
        toy_free(object);
        pieces += pieces_inside(object, size);
    }
    fact("pieces", pieces);
}

static void find_guard(const void *copy) {
    (void)copy;
    found = 0;
    for (size_t at = 0; at <= subject_size; at += 4096)
        found |= !is_readable(subject + at);
}

static void guards(void) {
    subject_size = 128 << 10;
    subject = toy_expand(key, 64);
    toy_expand(key, 100 << 10);
    toy_expand(key, 100 << 10);
    toy_call(key, find_guard);
    fact("after-small", found);
    subject = toy_expand(key, 100 << 10);
    toy_expand(key, 100 << 10);
    toy_call(key, find_guard);
    fact("after-large", found);
}

static void resizing(void) {
    void *object = toy_expand(key, 64);
    bool readable = false;
    for (size_t size = 65, turn = 0; size < 4 << 20; size = size * 3 / 2, turn++) {
        object = turn % 2 ? realloc(object, size) : toy_resize(object, size);
        REQUIRE(malloc_usable_size(object) >= size && pieces_inside(object, 64) == 8);
        readable |= is_readable(object);
    }
    REQUIRE(!toy_resize(object, SIZE_MAX / 2) && !toy_expand(key, SIZE_MAX - 8));
    object = reallocarray(object, 2, 32);
    REQUIRE(pieces_inside(object, 64) == 8);
    free(object);
    fact("readable", readable);
}

static void double_free(void) {
    const char *size = getenv("SIZE");
    REQUIRE(size);
    void *object = toy_expand(key, strtoul(size, NULL, 10));
    toy_free(object);
    toy_free(object);
}

static void resize_freed(void) {
    void *object = toy_expand(key, 64);
    toy_free(object);
    toy_resize(object, 32);
}

static void note_stack(const void *copy) {
    subject = (char *)copy;
}

static void flags(void) {
    toy_call(key, note_stack);
    const void *places[] = {key, toy_expand(key, 1 << 18), subject, toy_remember(key)};
    bool is_child = fork() == 0;
    wait(NULL);
    long undumped = 0, locked = 0;
    for (int i = 0; i < 4; i++) {
        undumped += has_flag(places[i], " dd");
        locked += has_flag(places[i], " lo");
    }
    fact(is_child ? "undumped-in-child" : "undumped", undumped);
    fact(is_child ? "locked-in-child" : "locked", locked);
}

enum { THREADS = 4, SHARED = 256 };
static void *_Atomic shared[SHARED];
static atomic_bool stopping;
static uint64_t expected;

// Swaps objects with other threads, so that most are freed by a thread that did not make them.
static void exchange(unsigned *seed) {
    size_t size = TOY_KEY_SIZE + rand_r(seed) % (rand_r(seed) % 64 ? 512 : 70000);
    void *old = atomic_exchange(&shared[rand_r(seed) % SHARED], toy_expand(key, size));
    REQUIRE(!old || toy_sign(old, 1) == expected);
    (rand_r(seed) % 2 ? free : toy_free)(old);
}

static void *keep_exchanging(void *number) {
    unsigned seed = (uintptr_t)number;
    for (int i = 0; i < 20000 || !stopping; i++)
        exchange(&seed);
    return NULL;
}

static void fork_under_threads(void) {
    pthread_t threads[THREADS];
    expected = toy_sign(key, 1);
    for (uintptr_t i = 0; i < THREADS; i++)
        REQUIRE(pthread_create(&threads[i], NULL, keep_exchanging, (void *)i) == 0);
    long children = 0;
    for (unsigned seed = 0; seed < 30; seed++) {
        int status;
        if (fork() == 0) {
            for (int i = 0; i < 200; i++)
                exchange(&seed);
            _exit(0);
        }
        children += wait(&status) > 0 && status == 0;
    }
    stopping = true;
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    fact("children", children);
}

static void *allocate_briefly(void *unused) {
    toy_keep_for_thread(key);
    toy_read_with_own_buffer(key, "key");
    for (size_t size = 32; size < 20000; size *= 2)
        toy_free(toy_expand(key, size));
    return unused;
}

static void churn(void) {
    run_in_thread(allocate_briefly);
    long before = mapped_kilobytes();
    for (int i = 0; i < 1000; i++)
        run_in_thread(allocate_briefly);
    fact("growth", mapped_kilobytes() - before);
}

static pthread_barrier_t turns;

static void *free_and_idle(void *unused) {
    for (int i = 0; i < SHARED; i++)
        toy_free(shared[i]);
    pthread_barrier_wait(&turns);
    pthread_barrier_wait(&turns);
    return unused;
}

static void idle_thread(void) {
    pthread_t idler;
    for (int i = 0; i < SHARED; i++)
        shared[i] = toy_expand(key, 200);
    pthread_barrier_init(&turns, NULL, 2);
    REQUIRE(pthread_create(&idler, NULL, free_and_idle, NULL) == 0);
    pthread_barrier_wait(&turns);
    long kept = SHARED;
    for (int i = 0; i < SHARED; i++) {
        void *object = toy_expand(key, 200);
        for (int old = 0; old < SHARED; old++)
            kept -= shared[old] == object;
    }
    pthread_barrier_wait(&turns);
    pthread_join(idler, NULL);
    fact("kept", kept);
}

static void *search_memory(void *unused) {
    found = readable_pieces();
    return unused;
}

// A new thread is outside the domain.
static void look_while_open(void) {
    run_in_thread(search_memory);
}

static void streams(void) {
    long before = readable_pieces();
    toy_load_stream("key", look_while_open);
    fact("while-open", found - before);
    fact("after", readable_pieces() - before);
}

const struct test_case cases[] = {
    {"placement", placement},
    {"wiping", wiping},
    {"guards", guards},
    {"resizing", resizing},
    {"double-free", double_free},
    {"resize-freed", resize_freed},
    {"flags", flags},
    {"fork-under-threads", fork_under_threads},
    {"churn", churn},
    {"idle-thread", idle_thread},
    {"streams", streams},
    {0},
};
