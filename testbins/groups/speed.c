// Built with: cc @compile_flags.txt speed.c $(pkg-config --cflags --libs harden)
// Usage: speed pair|waiting|reading PAGES THREADS ROUNDS. Each line of output has the CPU
// nanoseconds, over all threads, of the bare operation and then of the library's. The two take
// turns to go first.
#include "checks.h"

#include <semaphore.h>
#include <time.h>

static char *pages[2];
static size_t size;
static sem_t never;

static void bare_pair(void) {
    unsigned pkru;
    __asm__ volatile("rdpkru" : "=a"(pkru) : "c"(0) : "rdx");
    __asm__ volatile("wrpkru" : : "a"(pkru & ~(3U << 30)), "c"(0), "d"(0) : "memory");
    __asm__ volatile("wrpkru" : : "a"(pkru), "c"(0), "d"(0) : "memory");
}

static void group_pair(void) {
    OK(harden_group_begin(1, RW));
    OK(harden_group_end(1));
}

static void bare_protect(void) {
    OK(mprotect(pages[0], size, R));
    OK(mprotect(pages[0], size, RW));
}

static void group_protect(void) {
    OK(harden_group_protect(1, R));
    OK(harden_group_protect(1, RW));
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static void *wait_on(void *unused) {
    sem_wait(&never);
    return unused;
}

static void *read_on(void *unused) {
    int ends[2];
    char byte;
    OK(pipe(ends));
    OK(read(ends[0], &byte, 1));
    return unused;
}

int main(int argc, char **argv) {
    EXPECT(argc, 5);
    bool is_pair = strcmp(argv[1], "pair") == 0;
    void (*sides[])(void) = {is_pair ? bare_pair : bare_protect,
                             is_pair ? group_pair : group_protect};
    size = atol(argv[2]) * PAGE;
    OK(harden_groups_init(1, 0, 0));
    pages[0] = mmap(NULL, size, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    OK(harden_group_map(1, size, (void **)&pages[1]));
    OK(harden_group_begin(1, RW));
    for (int side = is_pair; side < 2; side++) {
        OK(madvise(pages[side], size, MADV_NOHUGEPAGE));
        memset(pages[side], 1, size);
    }
    OK(harden_group_end(1));
    sem_init(&never, 0, 0);
    for (int i = 1; i < atoi(argv[3]); i++)
        spawn(strcmp(argv[1], "reading") == 0 ? read_on : wait_on, NULL);
    usleep(100000);
    int repeats = is_pair ? 100000 : 100;
    for (int round = 0; round < atoi(argv[4]); round++) {
        double times[2];
        for (int turn = round; turn < round + 2; turn++) {
            double start = now();
            for (int i = 0; i < repeats; i++)
                sides[turn % 2]();
            times[turn % 2] = (now() - start) / repeats / (is_pair ? 1 : 2);
        }
        printf("%f %f\n", times[0], times[1]);
    }
    return 0;
}
