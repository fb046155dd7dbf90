// Built with: c++ @compile_flags.txt levels.cc probe.c libtoy.so
// Goes between the two domains in every way. `toy_sign_around` needs the key, and calls its hook
// from a helper that does not; `toy_lend` gives its callback the key.
#include "probe.h"

#include <csetjmp>
#include <csignal>
#include <pthread.h>
#include <sys/time.h>
#include <unistd.h>

static sigjmp_buf outside;
static sigjmp_buf in_hook;
static sigjmp_buf in_callback;
static volatile long handled;
static volatile long open_in_handler;

static void report(const char *name) {
    fact(name, is_readable(key));
}

// More rounds than the stacks would last, if each lost its place.
static void repeat(void (*round)()) {
    for (int i = 0; i < 20000; i++)
        round();
    fact("signature", static_cast<int>(toy_sign_around(key, nullptr)));
    report("open-after");
}

static void nest() {
    auto hook = [] {
        report("open-in-hook");
        toy_lend(key, [](const void *copy) { fact("pieces", pieces_in(copy, TOY_KEY_SIZE)); });
        report("open-in-hook-after");
    };
    fact("signature", static_cast<int>(toy_sign_around(key, hook)));
}

static void jump_outside() {
    repeat([] {
        if (!sigsetjmp(outside, 0))
            toy_sign_around(key,
                            [] { toy_lend(key, [](const void *) { siglongjmp(outside, 1); }); });
    });
}

static void jump_to_hook() {
    toy_sign_around(key, [] {
        repeat([] {
            if (!sigsetjmp(in_hook, 0))
                toy_lend(key, [](const void *) { siglongjmp(in_hook, 1); });
        });
    });
}

static void jump_to_callback() {
    toy_lend(key, [](const void *copy) {
        for (volatile int i = 0; i < 20000; i = i + 1)
            if (!sigsetjmp(in_callback, 0))
                toy_sign_around(key, [] { siglongjmp(in_callback, 1); });
        fact("pieces", pieces_in(copy, TOY_KEY_SIZE));
    });
    report("open-after");
}

static void throw_outside() {
    repeat([] {
        try {
            toy_lend(key, [](const void *) { throw 1; });
        } catch (int) {
            handled = handled + 1;
        }
    });
}

static void cancel_in_hook() {
    static volatile int sleeping;
    pthread_t thread;
    auto start = [](void *) -> void * {
        toy_sign_around(key, [] {
            for (sleeping = gettid();;)
                pause();
        });
        return nullptr;
    };
    REQUIRE(pthread_create(&thread, nullptr, start, nullptr) == 0);
    wait_until_asleep(&sleeping);
    void *result;
    REQUIRE(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0);
    fact("cancelled", result == PTHREAD_CANCELED);
}

// A handler may arrive between any two instructions of a gate, and crosses them all itself.
static void storm() {
    static const uint64_t expected = toy_sign_around(key, nullptr);
    signal(SIGALRM, [](int) {
        open_in_handler = open_in_handler | is_readable(key);
        REQUIRE(toy_sign_around(key, nullptr) == expected);
        handled = handled + 1;
    });
    const itimerval often = {{0, 100}, {0, 100}};
    setitimer(ITIMER_REAL, &often, nullptr);
    auto hook = [] {
        for (int i = 0; i < 200; i++)
            toy_sign(key, 1);
    };
    while (handled < 3000)
        REQUIRE(toy_sign_around(key, hook) == expected);
    signal(SIGALRM, SIG_IGN);
    fact("open-in-handler", open_in_handler);
}

// No trace has seen `toy_call`, so it gets the key through a fault.
static void with_signals_blocked() {
    auto look = [](int) {
        sigset_t now;
        sigprocmask(SIG_BLOCK, nullptr, &now);
        fact("blocked", sigismember(&now, SIGSEGV));
        toy_call(key, [](const void *copy) { fact("pieces", pieces_in(copy, TOY_KEY_SIZE)); });
        report("open-after");
    };
    struct sigaction action = {};
    action.sa_handler = look;
    sigfillset(&action.sa_mask);
    sigaction(SIGUSR1, &action, nullptr);
    raise(SIGUSR1);
    pthread_sigmask(SIG_SETMASK, &action.sa_mask, nullptr);
    look(0);
}

const test_case cases[] = {
    {"nest", nest},
    {"jump-outside", jump_outside},
    {"jump-to-hook", jump_to_hook},
    {"jump-to-callback", jump_to_callback},
    {"throw-outside", throw_outside},
    {"cancel-in-hook", cancel_in_hook},
    {"storm", storm},
    {"signals-blocked", with_signals_blocked},
    {},
};
