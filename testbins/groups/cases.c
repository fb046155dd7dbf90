// Built with: cc @compile_flags.txt cases.c $(pkg-config --cflags --libs harden)
// Usage: cases keys|pages CASE. Prints "passed", or the check that failed.
#include "checks.h"

#include <semaphore.h>
#include <signal.h>
#include <sys/wait.h>
#include <threads.h>

enum { KEYS = 6, FOR_GROUPS = KEYS - 1 };

static char *page;
static sem_t ready, go;
static bool has_keys;
static pid_t sleeper;

// The key on a page, by /proc. With null, the start of the largest mapping that has a key.
static long key_of(const void *address) {
    FILE *maps = fopen("/proc/self/smaps", "r");
    EXPECT(!maps, false);
    char line[512];
    unsigned long start = 0, end = 0, a, b, largest = 0;
    long key, found = -1;
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%lx-%lx", &a, &b) == 2) {
            start = a, end = b;
        } else if (sscanf(line, "ProtectionKey: %ld", &key) == 1) {
            if (address && (unsigned long)address - start < end - start)
                found = key;
            if (!address && key && end - start > largest)
                largest = end - start, found = start;
        }
    fclose(maps);
    return found;
}

static void touch(unsigned group) {
    OK(harden_group_begin(group, RW));
    OK(harden_group_end(group));
}

static void errors(void) {
    void *object;
    page = new_group(1);
    EXPECT(harden_groups_init(1, 0, 0), EEXIST);
    EXPECT(harden_group_begin(2, R), ENOENT);
    EXPECT(harden_group_protect(2, R), ENOENT);
    EXPECT(harden_group_begin(1, PROT_EXEC), EINVAL);
    EXPECT(harden_group_end(1), EPERM);
    OK(harden_group_begin(1, R));
    EXPECT(harden_group_unmap(1), EBUSY);
    OK(harden_group_end(1));
    EXPECT(harden_group_end(1), EPERM);
    EXPECT(harden_group_alloc(1, -1, &object), ENOMEM);
    OK(harden_group_alloc(1, 40, &object));
    EXPECT(harden_group_free(1, (char *)object + 16), EFAULT);
    EXPECT(harden_group_free(1, page), EFAULT);
    OK(harden_group_free(1, object));
    EXPECT(harden_group_free(1, object), EALREADY);
    OK(harden_group_unmap(1));
    EXPECT(harden_group_unmap(1), ENOENT);
    EXPECT(!strstr(harden_groups_strerror(ENOENT), "no such group"), false);
    EXPECT(!strstr(harden_groups_strerror(EALREADY), "already free"), false);
    EXPECT(!strstr(harden_groups_strerror(EPERM), "without a begin"), false);
}

static void nesting(void) {
    page = new_group(1);
    for (int i = 0; i < 32; i++)
        OK(harden_group_begin(1, i % 2 ? R : RW));
    EXPECT(harden_group_begin(1, R), EOVERFLOW);
    for (int i = 32; i--;) {
        EXPECT(rights_to(page), i % 2 ? R : RW);
        OK(harden_group_end(1));
    }
    EXPECT(rights_to(page), NONE);
}

static void heap(void) {
    enum { OBJECTS = 300 };
    char *objects[OBJECTS];
    OK(harden_group_map(1, 0, NULL));
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < OBJECTS; i++) {
            size_t size = i ? 1 + i % 3 * i : 3 << 20;
            OK(harden_group_alloc(1, size, (void **)&objects[i]));
            EXPECT(rights_to(objects[i]), NONE);
            OK(harden_group_begin(1, RW));
            EXPECT(objects[i][0] | objects[i][size - 1], 0);
            memset(objects[i], 1, size);
            OK(harden_group_end(1));
        }
        for (size_t i = 0; i < OBJECTS; i++)
            OK(harden_group_free(1, objects[i]));
    }
}

static void reuse(void) {
    char *pages[FOR_GROUPS + 1];
    for (unsigned i = 0; i <= FOR_GROUPS; i++)
        pages[i] = new_group(i);
    for (unsigned i = 0; i < FOR_GROUPS; i++)
        OK(harden_group_begin(i, RW));
    EXPECT(harden_group_begin(FOR_GROUPS, RW), EAGAIN);
    EXPECT(pkey_alloc(0, PKEY_DISABLE_ACCESS) > 0, true);
    for (unsigned i = 0; i < FOR_GROUPS; i++)
        OK(harden_group_end(i));
    touch(0);
    long oldest = key_of(pages[1]);
    OK(harden_group_begin(FOR_GROUPS, RW));
    EXPECT(key_of(pages[FOR_GROUPS]), oldest);
    for (unsigned i = 0; i < FOR_GROUPS; i++)
        EXPECT(rights_to(pages[i]), NONE);
    OK(harden_group_end(FOR_GROUPS));
    OK(harden_group_unmap(FOR_GROUPS));
    OK(harden_group_begin(1, RW));
    EXPECT(key_of(pages[1]), oldest);
    EXPECT(rights_to(pages[FOR_GROUPS]), NONE);
}

static void eviction_rate(void) {
    for (unsigned i = 0; i < FOR_GROUPS; i++)
        new_group(i), touch(i);
    char *first = new_group(10), *second = new_group(11);
    OK(harden_group_protect(10, R));
    OK(harden_group_protect(11, R));
    EXPECT(key_of(first) == 0 && key_of(second) > 0, true);
}

static void metadata(void) {
    new_group(1);
    EXPECT(rights_to((void *)key_of(NULL)), R);
}

static void execute_only(void) {
    page = new_group(0);
    OK(harden_group_begin(0, RW));
    memcpy(page, (unsigned char[]){0xb8, 7, 0, 0, 0, 0xc3}, 6); // mov eax, 7; ret
    OK(harden_group_end(0));
    OK(harden_group_protect(0, PROT_EXEC));
    for (unsigned i = 1; i < 2 * KEYS; i++) {
        new_group(i);
        OK(harden_group_begin(i, RW));
        EXPECT(rights_to(page), NONE);
        EXPECT(((int (*)(void))page)(), 7);
        OK(harden_group_end(i));
    }
}

static int look(void *address) {
    return rights_to(address);
}

static void *look_and_hold(void *address) {
    long rights = look(address);
    OK(harden_group_begin(1, RW));
    sem_post(&ready);
    sem_wait(&go);
    return (void *)rights;
}

static void births(void) {
    page = new_group(1);
    OK(harden_group_begin(1, RW));
    thrd_t thread;
    int rights;
    EXPECT(thrd_create(&thread, look, page), thrd_success);
    EXPECT(thrd_join(thread, &rights), thrd_success);
    EXPECT(rights, NONE);
    sem_post(&go);
    EXPECT(join(spawn(look_and_hold, page)), NONE);
}

static void exit_and_fork(void) {
    page = new_group(1);
    pthread_t holder = spawn(look_and_hold, page);
    sem_wait(&ready);
    int status;
    if (fork() == 0)
        _exit(rights_to(page) != NONE || harden_group_unmap(1));
    wait(&status);
    OK(status);
    EXPECT(harden_group_unmap(1), EBUSY);
    sem_post(&go);
    join(holder);
    EXPECT(rights_to(page), NONE);
    OK(harden_group_unmap(1));
}

static void pause_here(int number) {
    (void)number;
    sem_post(&ready);
    OK(sem_wait(&go));
}

enum manner { SLEEPING, BLOCKING, IN_HANDLER, TIMED };

static void *wait_and_look(void *manner) {
    EXPECT(rights_to(page), RW);
    sleeper = gettid();
    sigset_t all;
    sigfillset(&all);
    if ((long)manner == BLOCKING)
        pthread_sigmask(SIG_BLOCK, &all, NULL);
    if ((long)manner == TIMED) {
        sem_post(&ready);
        OK(sem_timedwait(&go, &(struct timespec){.tv_sec = time(NULL) + 60}));
    } else {
        (long)manner == IN_HANDLER ? (void)raise(SIGUSR1) : pause_here(0);
    }
    return (void *)(long)rights_to(page);
}

static void wait_until_asleep(void) {
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", sleeper);
    for (; state != 'S'; usleep(1000)) {
        FILE *file = fopen(path, "r");
        EXPECT(file && fscanf(file, "%*d %*s %c", &state) == 1, true);
        fclose(file);
    }
}

static void all_threads(void) {
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = pause_here}, NULL);
    page = new_group(1);
    for (long manner = SLEEPING; manner <= TIMED; manner++) {
        // Enough changes for the library to trust signals again.
        for (int i = 0; i < 200; i++)
            OK(harden_group_protect(1, i % 2 ? RW : R));
        pthread_t thread = spawn(wait_and_look, (void *)manner);
        sem_wait(&ready);
        wait_until_asleep();
        // The second change finds the thread waiting inside the library's handler.
        OK(harden_group_protect(1, NONE));
        OK(harden_group_protect(1, R));
        // A key serves wherever a signal is safe.
        EXPECT(key_of(page) > 0, has_keys && manner == SLEEPING);
        sem_post(&go);
        EXPECT(join(thread), R);
    }
}

static _Atomic int announced = -1;

static void *churn(void *unused) {
    int own = pkey_alloc(0, 0);
    for (int seen = -1, round; (round = announced) != -2;) {
        touch(2);
        pkey_set(own, 0);
        if (round != seen) {
            EXPECT(rights_to(page), round % 2 ? RW : NONE);
            seen = round;
            sem_post(&ready);
        }
    }
    return unused;
}

static void busy_thread(void) {
    page = new_group(1);
    new_group(2);
    pthread_t thread = spawn(churn, NULL);
    for (int round = 0; round < 200; round++) {
        OK(harden_group_protect(1, round % 2 ? RW : NONE));
        announced = round;
        sem_wait(&ready);
    }
    announced = -2;
    join(thread);
}

static void use_in_handler(int number) {
    (void)number;
    EXPECT(rights_to(page), NONE);
    OK(harden_group_begin(1, R));
    EXPECT(rights_to(page), R);
    OK(harden_group_end(1));
}

static void handler(void) {
    page = new_group(1);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = use_in_handler}, NULL);
    OK(harden_group_begin(1, RW));
    raise(SIGUSR1);
    EXPECT(rights_to(page), RW);
}

#define CASE(name)                                                                                 \
    { #name, name }

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {CASE(errors),        CASE(nesting),     CASE(heap),         CASE(reuse),
                 CASE(eviction_rate), CASE(metadata),    CASE(execute_only), CASE(births),
                 CASE(exit_and_fork), CASE(all_threads), CASE(busy_thread),  CASE(handler)};
    EXPECT(argc, 3);
    has_keys = strcmp(argv[1], "keys") == 0;
    sem_init(&ready, 0, 0);
    sem_init(&go, 0, 0);
    EXPECT(harden_group_begin(1, R), ENXIO);
    OK(harden_groups_init(0.5, KEYS, has_keys ? 0 : HARDEN_GROUPS_PAGES));
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        if (strcmp(argv[2], cases[i].name) == 0) {
            cases[i].run();
            puts("passed");
        }
    return 0;
}
