// Built with: c++ @compile_flags.txt unwinding.cc probe.c libtoy.so
// Leaving a callback without returning closes the domain, and gives back the protected stack.
#include "probe.h"

#include <csetjmp>
#include <pthread.h>
#include <stdexcept>
#include <ucontext.h>

namespace {

const void *first_copy;
long drift;
long cleanups;
long readable;
jmp_buf target;

void note_depth(const void *copy) {
    first_copy = first_copy ? first_copy : copy;
    drift |= copy != first_copy;
}

void clean_up() {
    cleanups++;
    readable |= is_readable(key);
}

struct Cleanup {
    ~Cleanup() {
        clean_up();
    }
};

void report() {
    fact("cleanups", cleanups);
    fact("drift", drift);
    fact("readable", readable);
    fact("signature", static_cast<long>(toy_sign(key, 3)));
}

void jump_out(const void *copy) {
    note_depth(copy);
    longjmp(target, 1);
}

void jump_once() {
    Cleanup cleanup;
    if (!setjmp(target))
        toy_call(key, jump_out);
}

void jumps() {
    for (int i = 0; i < 5000; i++)
        jump_once();
    report();
}

void jump_within() {
    toy_call(key, [](const void *copy) {
        if (!setjmp(target))
            toy_call(copy, jump_out);
        fact("signature-inside", static_cast<long>(toy_sign(copy, 3)));
    });
    clean_up();
    report();
}

// The target lies on a coroutine's stack, at a lower address than the gate's caller.
void jump_to_coroutine() {
    static char stack[64 << 10];
    static ucontext_t here, there;
    getcontext(&there);
    there.uc_stack.ss_sp = stack;
    there.uc_stack.ss_size = sizeof stack;
    auto body = [] {
        if (!setjmp(target))
            swapcontext(&there, &here);
        clean_up();
        report();
        exit(0);
    };
    makecontext(&there, body, 0);
    swapcontext(&here, &there);
    toy_call(key, jump_out);
}

void exceptions() {
    for (int i = 0; i < 5000; i++) {
        try {
            Cleanup cleanup;
            toy_call(key, [](const void *copy) {
                note_depth(copy);
                throw std::runtime_error("out");
            });
        } catch (const std::runtime_error &error) {
            REQUIRE(error.what()[0] == 'o');
        }
    }
    report();
}

void thread_exits() {
    for (int i = 0; i < 1000; i++) {
        run_in_thread([](void *) -> void * {
            Cleanup cleanup;
            toy_call(key, [](const void *copy) {
                note_depth(copy);
                pthread_exit(nullptr);
            });
            abort();
        });
    }
    report();
}

void cancellations() {
    static volatile int sleeper;
    auto sleep = [](void *) -> void * {
        Cleanup cleanup;
        toy_sleep(key, &sleeper);
        abort();
    };
    for (int i = 0; i < 50; i++) {
        pthread_t thread;
        void *result;
        sleeper = 0;
        REQUIRE(pthread_create(&thread, nullptr, sleep, nullptr) == 0);
        wait_until_asleep(&sleeper);
        REQUIRE(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0);
        REQUIRE(result == PTHREAD_CANCELED);
    }
    report();
}

} // namespace

const test_case cases[] = {
    {"jumps", jumps},
    {"jump-within", jump_within},
    {"jump-to-coroutine", jump_to_coroutine},
    {"exceptions", exceptions},
    {"thread-exits", thread_exits},
    {"cancellations", cancellations},
    {},
};
