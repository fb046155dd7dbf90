// Built with: cc @compile_flags.txt masked.c probe.c libtoy.so, with shares.c in that library.
// Masked code keeps its shares whole and fresh among signals, threads, forks and foreign code.
#include "../../runtime/mask/layout.h"
#include "probe.h"
#include "shares.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <string.h>
#include <sys/time.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

enum { STORES = 1000, SIGNALS = 200, COUNTS = 1000003 };

static uint64_t seen[2][STORES];
static int seen_count;

// A plain word counts as its own data share, with a mask of 0.
static void look(const void *word) {
    bool is_alias = (intptr_t)word < 0;
    const char *data = (const char *)((uintptr_t)word + (is_alias ? MASK_BASE : 0));
    seen[0][seen_count] = *(const uint64_t *)data;
    seen[1][seen_count++] = is_alias ? *(const uint64_t *)(data + MASK_DISTANCE) : 0;
}

static long repeats_in(const uint64_t *words) {
    long repeats = 0;
    for (int i = 0; i < seen_count; i++)
        repeats += memmem(words, i * sizeof *words, &words[i], sizeof *words) != NULL;
    return repeats;
}

static void tell_repeats(void) {
    for (int i = 0; i < seen_count; i++)
        REQUIRE((seen[0][i] ^ seen[1][i]) == (seen[0][0] ^ seen[1][0]));
    fact("stores", seen_count);
    fact("repeats", repeats_in(seen[0]) + repeats_in(seen[1]));
}

static void *store_a_quarter(void *unused) {
    shares_repeat(key, STORES / 4, look);
    return unused;
}

static void store_in_handler(int number) {
    (void)number;
    store_a_quarter(NULL);
}

static void handle(void (*handler)(int)) {
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler}, NULL);
}

static void raise_inside(void) {
    raise(SIGUSR1);
}

static void fresh(void) {
    handle(store_in_handler);
    shares_hold(raise_inside);
    store_a_quarter(NULL);
    run_in_thread(store_a_quarter);
    run_in_thread(store_a_quarter);
    tell_repeats();
}

static pid_t child;

static void fork_now(void) {
    child = getenv("RAW") ? _Fork() : fork();
}

static void fork_in_handler(int number) {
    (void)number;
    fork_now();
}

static void fork_at_first_look(const void *word) {
    if (!seen_count)
        getenv("IN_HANDLER") ? raise_inside() : fork_now();
    look(word);
}

// The child hands over all but the store that came before the fork.
static void forks(void) {
    int ends[2];
    REQUIRE(pipe(ends) == 0);
    handle(fork_in_handler);
    shares_repeat(key, STORES / 2, fork_at_first_look);
    ssize_t size = (seen_count - 1) * (ssize_t)sizeof **seen;
    for (int share = 0; share < 2; share++)
        REQUIRE(size == (child ? read(ends[0], &seen[share][seen_count], size)
                               : write(ends[1], &seen[share][1], size)));
    if (!child)
        _exit(0);
    seen_count += seen_count - 1;
    tell_repeats();
}

static volatile bool done;
static volatile long handled, torn, wrong;

// One signal at a time, so that the code in between always gets on.
static void set_alarm(void) {
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 100}, NULL);
}

static void check_words(int number, siginfo_t *info, void *context);

static void expect_alarm(void) {
    int flags = SA_SIGINFO | SA_RESETHAND | SA_ONSTACK;
    sigaction(SIGALRM, &(struct sigaction){.sa_sigaction = check_words, .sa_flags = flags}, NULL);
    set_alarm();
}

static char alternate[1 << 16];

static void check_words(int number, siginfo_t *info, void *context) {
    bool is_on_alternate = (uintptr_t)&context - (uintptr_t)alternate < sizeof alternate;
    wrong += number != SIGALRM || info->si_signo != SIGALRM || info->si_code != SI_KERNEL ||
             is_on_alternate != (getenv("ALTERNATE") != NULL);
    torn += shares_torn_words();
    done = ++handled == SIGNALS;
    if (!done)
        expect_alarm();
}

static void churn(void) {
    expect_alarm();
    shares_churn(&done, getenv("COPIES"));
}

static void *do_nothing(void *unused) {
    return unused;
}

static void storm(void) {
    if (getenv("THREADED"))
        run_in_thread(do_nothing);
    if (getenv("ALTERNATE"))
        sigaltstack(&(stack_t){.ss_sp = alternate, .ss_size = sizeof alternate}, NULL);
    shares_hold(churn);
    fact("handled", handled);
    fact("torn", torn);
    fact("wrong", wrong);
}

static sem_t started, finished;

static void *count_second(void *unused) {
    sem_post(&started);
    shares_count(1, COUNTS);
    sem_post(&finished);
    return unused;
}

static void count_for_timer(union sigval unused) {
    count_second(unused.sival_ptr);
}

// The C library makes a timer's thread with no call that could be interposed.
static void count_side_by_side(void) {
    pthread_t thread;
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_THREAD,
                             .sigev_notify_function = count_for_timer};
    if (getenv("TIMER"))
        REQUIRE(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0 &&
                timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 1}, NULL) == 0);
    else
        REQUIRE(pthread_create(&thread, NULL, count_second, NULL) == 0);
    sem_wait(&started);
    shares_count(0, COUNTS);
    sem_wait(&finished);
    fact("first", shares_counted(0));
    fact("second", shares_counted(1));
}

static void neighbours(void) {
    sem_init(&started, 0, 0);
    sem_init(&finished, 0, 0);
    shares_hold(count_side_by_side);
}

static double weigh(long a, long b, long c, long d, long e, long f, long g, long h, long i,
                    double j, double k, double l, double m, double n, double o, double p, double q,
                    double r) {
    long whole = a + b + c + d + e + f + 100 * g + 1000 * h + 10000 * i;
    return (double)whole + j + k + l + m + n + o + p + q + 1000000 * r;
}

static void jump_back(jmp_buf buffer) {
    longjmp(buffer, 3);
}

static void foreign(void) {
    fact("weighed", (long)shares_call_with_many(weigh));
    fact("sorted", shares_sort());
    fact("caught", shares_catch(jump_back));
}

uint64_t saved[5];
void save_registers(void);
__asm__("save_registers:\n lea saved(%rip), %rax\n"
        ".irp r, rbx, r12, r13, r14, r15\n mov %\\r, (%rax)\n add $8, %rax\n .endr\n ret");

static void registers(void) {
    fact("kept", shares_call_holding(key, save_registers));
    fact("pieces", pieces_in(saved, sizeof saved));
}

static void pass_bad_address(void) {
    fact("failed", access((const char *)8, F_OK));
}

static void bad_address(void) {
    shares_hold(pass_bad_address);
}

static void sort(void) {
    fact("sorted", shares_sort());
}

static void run_coroutine(void) {
    ucontext_t here, there;
    getcontext(&there);
    there.uc_stack = (stack_t){.ss_sp = alternate, .ss_size = sizeof alternate};
    there.uc_link = &here;
    makecontext(&there, sort, 0);
    swapcontext(&here, &there);
}

static void coroutine(void) {
    shares_hold(run_coroutine);
}

const struct test_case cases[] = {
    {"coroutine", coroutine},
    {"fresh", fresh},
    {"forks", forks},
    {"storm", storm},
    {"neighbours", neighbours},
    {"foreign", foreign},
    {"registers", registers},
    {"bad-address", bad_address},
    {0},
};
