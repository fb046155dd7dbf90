// Built with: cc @compile_flags.txt signals.c probe.c libtoy.so
// Handlers work as in the stock build, but run with the domain closed and see none of its state.
#include "probe.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

enum { ROUNDS = 20000, SIGNALS = 1000 };

static char alternate[64 << 10];
static volatile long handled, pieces, readable;
static uint64_t expected;
static sigjmp_buf target;

static void install(int number, void (*handler)(int, siginfo_t *, void *), int flags) {
    stack_t stack = {.ss_sp = alternate, .ss_size = sizeof alternate};
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags};
    if (getenv("ALTERNATE"))
        action.sa_flags |= SA_ONSTACK;
    REQUIRE(sigaltstack(&stack, NULL) == 0 && sigaction(number, &action, NULL) == 0);
}

static void set_timer(long microseconds) {
    struct itimerval timer = {{0, microseconds}, {0, microseconds}};
    REQUIRE(setitimer(ITIMER_REAL, &timer, NULL) == 0);
}

static void report(void) {
    fact("pieces", pieces + pieces_in(alternate, sizeof alternate));
    fact("readable", readable);
}

static void inspect(int number, siginfo_t *info, void *argument) {
    const ucontext_t *context = argument;
    const char *frame = __builtin_frame_address(0);
    bool on_alternate = (uintptr_t)frame - (uintptr_t)alternate < sizeof alternate;
    REQUIRE(info->si_signo == number && on_alternate == !!getenv("ALTERNATE"));
    pieces += pieces_in(context->uc_mcontext.gregs, sizeof(gregset_t));
    pieces += pieces_in(context->uc_mcontext.fpregs, sizeof *context->uc_mcontext.fpregs);
    pieces += pieces_in(frame - 1024, 2048);
    readable |= is_readable(key);
    handled++;
}

static void inspect_and_call(int number, siginfo_t *info, void *context) {
    inspect(number, info, context);
    REQUIRE(toy_sign(key, ROUNDS / 10) != expected);
}

// Short calls put many of the signals inside the gate itself.
static void sign_during_storm(void) {
    expected = toy_sign(key, ROUNDS);
    uint64_t brief = toy_sign(key, 1);
    set_timer(200);
    while (handled < SIGNALS) {
        REQUIRE(toy_sign(key, ROUNDS) == expected);
        for (int i = 0; i < 500; i++)
            REQUIRE(toy_sign(key, 1) == brief);
    }
    set_timer(0);
    report();
}

static void storm(void) {
    install(SIGALRM, inspect, 0);
    sign_during_storm();
}

static void storm_with_calls(void) {
    install(SIGALRM, inspect_and_call, 0);
    sign_during_storm();
}

static void raise_first(const void *copy) {
    toy_sign(copy, 1);
    raise(SIGUSR1);
}

static void raise_second(int number, siginfo_t *info, void *context) {
    raise(SIGUSR2);
    inspect_and_call(number, info, context);
}

static void nested(void) {
    install(SIGUSR1, raise_second, 0);
    install(SIGUSR2, inspect_and_call, 0);
    toy_call(key, raise_first);
    fact("handled", handled);
    report();
}

static void search_alternate(int number, siginfo_t *info, void *context) {
    pieces += pieces_in(alternate, sizeof alternate);
    inspect_and_call(number, info, context);
}

// The kernel stacks the second frame on the first before any handler has run.
static void release_both(const void *copy) {
    sigset_t none, both;
    sigemptyset(&both);
    sigaddset(&both, SIGUSR1);
    sigaddset(&both, SIGUSR2);
    sigprocmask(SIG_BLOCK, &both, &none);
    raise(SIGUSR1);
    raise(SIGUSR2);
    toy_sign(copy, 1);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

static void simultaneous(void) {
    install(SIGUSR1, search_alternate, 0);
    install(SIGUSR2, search_alternate, 0);
    toy_call(key, release_both);
    fact("handled", handled);
    report();
}

static void jump_out(int number, siginfo_t *info, void *context) {
    inspect(number, info, context);
    siglongjmp(target, 1);
}

// Were the interrupted calls not given up, they would fill the protected stack.
static void jumps(void) {
    install(SIGUSR1, jump_out, 0);
    while (handled < 5000)
        if (!sigsetjmp(target, 1))
            toy_call(key, raise_first);
    readable |= is_readable(key);
    fact("handled", handled);
    report();
}

static void catch_jump(const void *copy) {
    static const void *first_copy;
    first_copy = first_copy ? first_copy : copy;
    if (!sigsetjmp(target, 1))
        raise_first(copy);
    REQUIRE(copy == first_copy && toy_sign(copy, 1) == expected);
}

static void jumps_back_in(void) {
    install(SIGUSR1, jump_out, 0);
    expected = toy_sign(key, 1);
    while (handled < 100)
        toy_call(key, catch_jump);
    readable |= is_readable(key);
    report();
}

static void raise_from_library(int number, siginfo_t *info, void *context) {
    (void)number, (void)info, (void)context;
    toy_call(key, raise_first);
}

// The kernel cannot tell that the alternate stack is in use while the protected one is current.
static void reentered_alternate(void) {
    install(SIGUSR1, inspect, 0);
    install(SIGUSR2, raise_from_library, 0);
    raise(SIGUSR2);
    fact("handled", handled);
}

static long mask_bits(const sigset_t *set) {
    return *(const long *)set;
}

static void note_mask(int number) {
    sigset_t mask;
    sigprocmask(SIG_BLOCK, NULL, &mask);
    handled = mask_bits(&mask) * 100 + number;
}

static void settings(void) {
    struct sigaction action = {.sa_handler = note_mask, .sa_flags = SA_RESTART}, old;
    sigaddset(&action.sa_mask, SIGTERM);
    REQUIRE(sigaction(SIGSEGV, &action, &old) == 0 && old.sa_handler == SIG_DFL);
    fact("default-flags", old.sa_flags & SA_SIGINFO);
    fact("default-mask", mask_bits(&old.sa_mask));
    REQUIRE(signal(SIGSEGV, SIG_DFL) == note_mask && signal(SIGKILL, note_mask) == SIG_ERR);
    sigaction(SIGUSR1, &action, NULL);
    REQUIRE(sigaction(SIGUSR1, NULL, &old) == 0 && old.sa_handler == note_mask);
    fact("flags", old.sa_flags);
    fact("mask", mask_bits(&old.sa_mask));
    toy_call(key, raise_first);
    fact("mask-inside", handled);
    REQUIRE(signal(SIGUSR1, note_mask) == note_mask);
    raise(SIGUSR1);
    fact("mask-outside", handled);
    action.sa_flags = SA_RESETHAND | SA_NODEFER;
    sigaction(SIGUSR1, &action, NULL);
    toy_call(key, raise_first);
    fact("mask-undeferred", handled);
    REQUIRE(sigaction(SIGUSR1, NULL, &old) == 0 && old.sa_handler == SIG_DFL);
    fact("mask-after-reset", mask_bits(&old.sa_mask));
}

static void count(int number) {
    (void)number;
    handled++;
}

static void raw_handler(void) {
    struct {
        void (*handler)(int);
        unsigned long rest[3];
    } action;
    // The C library's own settings supply the restorer.
    signal(SIGALRM, SIG_IGN);
    REQUIRE(syscall(SYS_rt_sigaction, SIGALRM, NULL, &action, 8) == 0);
    action.handler = count;
    REQUIRE(syscall(SYS_rt_sigaction, SIGALRM, &action, NULL, 8) == 0);
    sign_during_storm();
    fact("readable-after", is_readable(key));
}

static volatile int sleeper;

static void *sleep_inside(void *unused) {
    toy_sleep(key, &sleeper);
    return unused;
}

// The C library signals every thread to make it change its user.
static void set_user(void) {
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, sleep_inside, NULL) == 0);
    wait_until_asleep(&sleeper);
    long changes = 0;
    for (int i = 0; i < 50; i++)
        changes += setuid(getuid()) == 0;
    fact("changes", changes);
    fact("pieces", readable_pieces());
}

const struct test_case cases[] = {
    {"storm", storm},
    {"storm-with-calls", storm_with_calls},
    {"nested", nested},
    {"simultaneous", simultaneous},
    {"jumps", jumps},
    {"reentered-alternate", reentered_alternate},
    {"jumps-back-in", jumps_back_in},
    {"settings", settings},
    {"raw-handler", raw_handler},
    {"set-user", set_user},
    {0},
};
