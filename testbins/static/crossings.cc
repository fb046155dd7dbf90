// Built with: c++ @compile_flags.txt crossings.cc, and -static or -static-pie
// Run as `crossings CASE` beside a file `key`. Each case leaves or interrupts a function that has
// the key in its frame, and prints facts as NAME=NUMBER that must not depend on hardening.
#include <cerrno>
#include <csetjmp>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <pthread.h>
#include <stdexcept>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

enum { KEY_SIZE = 32, THREADS = 4, ROUNDS = 50 };

static uint8_t *key;
static thread_local int own_count = 7;
static volatile sig_atomic_t signals;
static int destroyed;
static sigjmp_buf landing;

struct Guard {
    ~Guard() {
        __atomic_add_fetch(&destroyed, 1, __ATOMIC_RELAXED);
    }
};

static void fact(const char *name, long value) {
    printf("%s=%ld\n", name, value);
    fflush(stdout);
}

extern "C" __attribute__((noinline)) unsigned with_key(void (*meanwhile)()) {
    Guard guard;
    volatile uint8_t copy[KEY_SIZE];
    for (int i = 0; i < KEY_SIZE; i++)
        copy[i] = key[i];
    meanwhile();
    unsigned sum = 0;
    for (volatile uint8_t &byte : copy)
        sum = sum * 31 + byte;
    return sum % 251;
}

static void nothing() {
}

static void count_signal(int /*number*/) {
    signals = signals + 1;
}

static void *work(void * /*unused*/) {
    own_count += with_key(nothing) < 251;
    return reinterpret_cast<void *>(static_cast<intptr_t>(own_count));
}

static void *exit_inside(void * /*unused*/) {
    with_key([] { pthread_exit(nullptr); });
    abort();
}

static long run_threads(void *(*function)(void *)) {
    pthread_t threads[THREADS];
    for (pthread_t &thread : threads)
        pthread_create(&thread, nullptr, function, nullptr);
    long sum = 0;
    for (pthread_t thread : threads) {
        void *result;
        pthread_join(thread, &result);
        sum += reinterpret_cast<intptr_t>(result);
    }
    return sum;
}

static long mappings() {
    FILE *maps = fopen("/proc/self/maps", "r");
    long count = 0;
    for (int character; (character = getc(maps)) != EOF;)
        count += character == '\n';
    fclose(maps);
    return count;
}

static void threads() {
    fact("outside", run_threads(work));
    with_key([] { fact("inside", run_threads(work)); });
    run_threads(exit_inside);
    long before = mappings();
    for (int round = 0; round < ROUNDS; round++)
        run_threads(work);
    fact("stacks_are_released", mappings() < before + ROUNDS);
}

static void handlers() {
    signal(SIGUSR1, count_signal);
    fact("raised", with_key([] { raise(SIGUSR1); }));
    fact("handler_is_kept", signal(SIGUSR1, SIG_IGN) == count_signal);
    signal(SIGALRM, count_signal);
    itimerval often = {{0, 500}, {0, 500}};
    setitimer(ITIMER_REAL, &often, nullptr);
    while (signals < ROUNDS)
        with_key(nothing);
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, nullptr);
    sigprocmask(SIG_BLOCK, nullptr, &all);
    fact("faults_are_blocked", sigismember(&all, SIGSEGV));
    fact("refused", signal(SIGKILL, count_signal) == SIG_ERR ? errno : 0);
}

static int status_of(pid_t child) {
    int status = -1;
    waitpid(child, &status, 0);
    return status;
}

static void forks() {
    static pid_t child;
    unsigned sum = with_key([] { child = fork(); });
    if (!child)
        _exit(static_cast<int>(sum == with_key(nothing) ? sum : 255));
    fact("forked", status_of(child));
    with_key([] { fact("shell", system("exit 3")); }); // NOLINT(cert-env33-c)
    child = vfork(); // NOLINT(clang-analyzer-security.insecureAPI.vfork)
    if (!child)
        _exit(4);
    fact("vforked", status_of(child));
}

static void jumps() {
    volatile int count = 0;
    if (sigsetjmp(landing, 1) < ROUNDS)
        with_key([] { siglongjmp(landing, ++own_count); });
    signal(SIGUSR1, [](int) { siglongjmp(landing, 1); });
    sigsetjmp(landing, 1);
    count = count + 1;
    if (count < ROUNDS)
        with_key([] { raise(SIGUSR1); });
    fact("jumped", own_count + count);
}

static void exceptions() {
    int caught = 0;
    for (int round = 0; round < ROUNDS; round++) {
        try {
            with_key([] { with_key([] { throw std::runtime_error("inside"); }); });
        } catch (const std::exception &error) {
            caught += !strcmp(error.what(), "inside");
        }
    }
    fact("caught", caught);
    fact("destroyed", destroyed);
    fact("after", with_key(nothing));
    std::set_terminate([] {
        fact("terminated", 1);
        _exit(0);
    });
    with_key([] { throw 1; });
}

static void memory() {
    void *aligned = nullptr;
    fact("bad_alignment", posix_memalign(&aligned, 3, 1));
    fact("aligned", posix_memalign(&aligned, 256, 1) || reinterpret_cast<uintptr_t>(aligned) % 256);
    free(aligned);
    key = static_cast<uint8_t *>(realloc(key, 100000));
    fact("grown", malloc_usable_size(key) >= 100000);
    fact("mapped", mmap(nullptr, 0, PROT_READ, MAP_PRIVATE, -1, 0) == MAP_FAILED ? errno : 0);
}

// The filter forbids a system call that only the runtime makes, for each thread's stack.
static void filter() {
    sock_filter code[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                          BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_pkey_mprotect, 0, 1),
                          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
                          BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    sock_fprog program = {sizeof code / sizeof *code, code};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    fact("by_prctl", prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
    fact("by_syscall", syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program));
    fact("filtered", run_threads(work));
}

int main(int count, char **arguments) {
    static const struct {
        const char *name;
        void (*run)();
    } cases[] = {{"threads", threads}, {"handlers", handlers},     {"forks", forks},
                 {"jumps", jumps},     {"exceptions", exceptions}, {"memory", memory},
                 {"filter", filter}};
    key = static_cast<uint8_t *>(malloc(KEY_SIZE));
    FILE *file = fopen("key", "r");
    if (count != 2 || !file || !fread(key, KEY_SIZE, 1, file))
        return 2;
    fclose(file);
    fact("before", with_key(nothing));
    for (const auto &each : cases)
        if (!strcmp(arguments[1], each.name))
            each.run();
    fact("after", with_key(nothing));
    free(key);
}
