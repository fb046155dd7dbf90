// Built with: c++ @compile_flags.txt crossings.cc -s
// Crosses the gates of a program's own code in every way but a plain return, with a key in `main`'s
// frame. Takes the key's file and the names of the cases. Stock and hardened must print the same.
#include "cipher.h"

#include <csetjmp>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fcntl.h>
#include <memory>
#include <pthread.h>
#include <stdexcept>
#include <string>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define SEPARATE __attribute__((noinline))

namespace {

struct Noisy {
    const char *name;
    ~Noisy() {
        printf("left %s\n", name);
    }
};

jmp_buf resume;
volatile sig_atomic_t ticks;

SEPARATE void fail(int how) {
    if (how == 1)
        throw std::runtime_error("thrown");
    if (how == 2)
        longjmp(resume, 1); // NOLINT(cert-err52-cpp)
    if (how == 3)
        pthread_exit(nullptr);
    puts("no failure");
}

// These two alternate between needing the key and not.
SEPARATE uint32_t with_key(const cipher *key, int depth, int how);

SEPARATE uint32_t without_key(const cipher *key, int depth, int how) {
    printf("depth %d\n", depth);
    if (!depth)
        fail(how);
    return depth ? with_key(key, depth - 1, how) + 1 : 0;
}

uint32_t with_key(const cipher *key, int depth, int how) {
    cipher copy = *key;
    expand(&copy);
    return without_key(key, depth, how) + mac(&copy, "text");
}

SEPARATE void guarded(const cipher *key) {
    Noisy noisy{"guarded"};
    with_key(key, 2, 1);
}

SEPARATE void exceptions(const cipher *key) {
    for (int round = 0; round < 3; round++) {
        try {
            guarded(key);
        } catch (const std::exception &error) {
            printf("caught %s, then %08x\n", error.what(), with_key(key, 1, 0));
        }
    }
}

SEPARATE void jumps(const cipher *key) {
    for (volatile int round = 0; round < 3; round = round + 1) {
        if (!setjmp(resume)) // NOLINT(cert-err52-cpp)
            with_key(key, 2, 2);
        printf("jumped, then %08x\n", with_key(key, 1, 0));
    }
}

void *in_thread(void *key) {
    Noisy noisy{"thread"};
    printf("thread %08x\n", with_key(static_cast<cipher *>(key), 1, 0));
    with_key(static_cast<cipher *>(key), 2, 3);
    return nullptr;
}

SEPARATE void threads(cipher *key) {
    for (int round = 0; round < 3; round++) {
        pthread_t id;
        pthread_create(&id, nullptr, in_thread, key);
        pthread_join(id, nullptr);
    }
}

SEPARATE void processes(const cipher *key) {
    fflush(stdout);
    if (!fork()) {
        printf("child %08x\n", with_key(key, 1, 0));
        exit(0);
    }
    wait(nullptr);
    cipher copy = *key;
    if (!vfork()) { // NOLINT(clang-analyzer-security.insecureAPI.vfork)
        execl("/bin/echo", "echo", "executed", nullptr);
        _exit(1);
    }
    wait(nullptr);
    printf("parent %08x\n", with_key(&copy, 1, 0));
}

SEPARATE uint32_t quiet_mac(const cipher *key) {
    cipher copy = *key;
    expand(&copy);
    getppid();
    return mac(&copy, "text");
}

SEPARATE void signals(const cipher *key) {
    signal(SIGALRM, [](int) { ticks = ticks + 1; });
    itimerval often{{0, 50}, {0, 50}};
    uint32_t expected = quiet_mac(key);
    bool same = true;
    setitimer(ITIMER_REAL, &often, nullptr);
    while (ticks < 500)
        same &= quiet_mac(key) == expected;
    often = {};
    setitimer(ITIMER_REAL, &often, nullptr);
    printf("same under signals: %d\n", same);
}

SEPARATE double show(double value) {
    printf("%f\n", value);
    return value / 2;
}

SEPARATE double weigh(const cipher *key, double scale, long a, long b, long c, long d, long e,
                      long f, long g) {
    printf("%ld %ld %ld %ld %ld %ld %ld %f\n", a, b, c, d, e, f, g, scale);
    return show(scale) * (mac(key, "text") % 1000) + static_cast<double>(g);
}

using Lanes = int __attribute__((vector_size(16)));

SEPARATE void show_lanes(Lanes lanes) {
    lanes += lanes;
    printf("%d %d %d %d\n", lanes[0], lanes[1], lanes[2], lanes[3]);
}

SEPARATE void vectors(const cipher *key, int seed) {
    volatile unsigned char first = key->key[0];
    show_lanes(Lanes{seed, 2, 3, 4});
    printf("%d\n", first == key->key[0]);
}

SEPARATE void numbers(const cipher *key, long seed) {
    auto scale = static_cast<double>(seed);
    printf("%f\n", weigh(key, scale, seed, 2, 3, 4, 5, 6, seed + 7));
}

void say_fault(int) {
    (void)!write(STDOUT_FILENO, "fault\n", 6);
}

struct Holder {
    const cipher *volatile key;
};

// Where no trace saw this, each read is a fault that the runtime mends.
SEPARATE void peek(const Holder *holder) {
    for (int i = 0; i < 3; i++)
        printf("%d\n", holder->key->key[i] != 0);
    fflush(stdout);
}

// The handler runs once, and only for the program's own signal.
SEPARATE void one_shot(const Holder *holder) {
    struct sigaction action = {};
    action.sa_handler = say_fault;
    action.sa_flags = static_cast<int>(SA_RESETHAND);
    sigaction(SIGSEGV, &action, nullptr);
    peek(holder);
    sigaction(SIGSEGV, nullptr, &action);
    printf("%d %d\n", action.sa_handler == say_fault, (action.sa_flags & SA_RESETHAND) != 0);
    raise(SIGSEGV);
    sigaction(SIGSEGV, nullptr, &action);
    printf("%d\n", action.sa_handler == SIG_DFL);
    peek(holder);
}

SEPARATE void strings(const cipher *key) {
    std::string text(reinterpret_cast<const char *>(key->key), KEY_SIZE);
    text += text;
    printf("%08x\n", mac(key, text.c_str()));
}

} // namespace

int main(int count, char **arguments) { // NOLINT(bugprone-exception-escape): one case is that.
    cipher key;
    if (count < 2 || read(open(arguments[1], O_RDONLY), key.key, KEY_SIZE) != KEY_SIZE)
        return 2;
    expand(&key);
    const auto holder = std::make_unique<Holder>(Holder{&key});
    printf("%08x\n", with_key(&key, 1, 0));
    for (int i = 2; i < count; i++) {
        const char *name = arguments[i];
        if (!strcmp(name, "exceptions"))
            exceptions(&key);
        else if (!strcmp(name, "jumps"))
            jumps(&key);
        else if (!strcmp(name, "threads"))
            threads(&key);
        else if (!strcmp(name, "processes"))
            processes(&key);
        else if (!strcmp(name, "signals"))
            signals(&key);
        else if (!strcmp(name, "numbers"))
            numbers(&key, count);
        else if (!strcmp(name, "one-shot"))
            one_shot(holder.get());
        else if (!strcmp(name, "vectors"))
            vectors(&key, count);
        else if (!strcmp(name, "strings"))
            strings(&key);
        else
            with_key(&key, 2, 1);
    }
    return 0;
}
