// What programs do with memory that turns out to be masked. See `uses.h`.
#include "uses.h"

#include "../../runtime/mask/layout.h"

#include <errno.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { ROUNDS = 2000, LARGE = 100000 };

struct area {
    char text[256], other[256];
    char large[LARGE];
    int ends[2], number;
    socklen_t length;
    struct stat status;
    struct iovec parts[2];
    struct msghdr message;
    struct mmsghdr many[2];
    struct pollfd poll;
    struct timespec time;
    char *words[4];
    sigset_t signals;
    jmp_buf jump;
    long double real;
    long (*function)(long);
    _Alignas(16) volatile uint8_t bytes[16];
    long atomic, guarded, starts;
    pthread_once_t once;
    uint32_t turn;
    pthread_mutex_t mutex;
    pthread_cond_t condition;
    pthread_barrier_t barrier;
    sem_t semaphore;
};

static void report(const char *name, long value) {
    printf("%s=%ld\n", name, value);
}

static void report_text(const char *name, const volatile char *text, size_t size) {
    uint32_t hash = 1;
    for (size_t i = 0; i < size; i++)
        hash = hash * 33 + text[i];
    report(name, hash);
}

static void kernel(struct area *area) {
    REQUIRE(!socketpair(AF_UNIX, SOCK_STREAM, 0, area->ends));
    report("written", write(area->ends[0], area->text + 3, 40));
    area->poll = (struct pollfd){.fd = area->ends[1], .events = POLLIN};
    REQUIRE(poll(&area->poll, 1, 0) == 1 && area->poll.revents == POLLIN);
    REQUIRE(!ioctl(area->ends[1], FIONREAD, &area->number) && area->number == 40);
    report("read", read(area->ends[1], area->other + 5, 200));
    char ordinary[7];
    area->parts[0] = (struct iovec){area->text, 11};
    area->parts[1] = (struct iovec){area->large, 50};
    report("gathered", writev(area->ends[0], area->parts, 2));
    area->parts[0] = (struct iovec){ordinary, sizeof ordinary};
    area->parts[1] = (struct iovec){area->other + 101, 100};
    area->message = (struct msghdr){.msg_iov = area->parts, .msg_iovlen = 2, .msg_flags = -1};
    report("scattered", recvmsg(area->ends[1], &area->message, 0));
    report("flags", area->message.msg_flags);
    report_text("received", area->other, sizeof area->other);
    area->many[0] = area->many[1] = (struct mmsghdr){.msg_hdr = area->message};
    REQUIRE(sendmmsg(area->ends[0], area->many, 1, 0) == 1 && area->many[0].msg_len == 107);
    area->parts[1].iov_base = area->large + 3;
    REQUIRE(recvmmsg(area->ends[1], area->many, 2, MSG_DONTWAIT, NULL) == 1);
    report_text("many", area->large, area->many[0].msg_len + 20);
    area->length = 100;
    REQUIRE(!getsockopt(area->ends[0], SOL_SOCKET, SO_TYPE, area->text, &area->length));
    REQUIRE(area->text[0] == SOCK_STREAM && area->length == sizeof(int));
    strcpy(area->text, "key");
    REQUIRE(!stat(area->text, &area->status) && area->status.st_size == TOY_KEY_SIZE);
    REQUIRE(getcwd(area->text, sizeof area->text) == area->text && !chdir(area->text));
    REQUIRE(syscall(SYS_getrandom, area->text, 16, 0) == 16 && !getentropy(area->text, 16));
    REQUIRE(!clock_gettime(CLOCK_REALTIME, &area->time) && area->time.tv_sec > 1 << 30);
    REQUIRE(read(-1, area->text, 1) == -1 && errno == EBADF);
    strcpy(area->text, "exit 7");
    memcpy(area->words, (char *[]){"sh", "-c", area->text, NULL}, sizeof area->words);
    REQUIRE(!posix_spawnp(&area->number, "sh", NULL, NULL, area->words, environ));
    REQUIRE(waitpid(area->number, &area->number, 0) > 0 && WEXITSTATUS(area->number) == 7);
    REQUIRE(!sigemptyset(&area->signals) && !sigprocmask(SIG_BLOCK, NULL, &area->signals));
}

static void streams(struct area *area) {
    FILE *file = tmpfile();
    REQUIRE(!setvbuf(file, area->large + LARGE - 999, _IOFBF, 998));
    memset(area->text, 'x', 99);
    memcpy(area->text + 99, "\n", 2);
    REQUIRE(fputs(area->text, file) >= 0 && fputs(area->text, file) >= 0);
    REQUIRE(fwrite(area->large + 1, 3, LARGE / 4, file) == LARGE / 4);
    rewind(file);
    REQUIRE(fgets(area->other + 1, 200, file) == area->other + 1);
    char *line = area->text + 1;
    size_t size = 200;
    report("line", getline(&line, &size, file));
    area->large[LARGE - 1000] = area->large[LARGE - 1] = 1;
    report("items", (long)fread(area->large, 7, LARGE / 8, file));
    fclose(file);
    report_text("text", area->text, 2 * sizeof area->text + 2000);
}

static int print_list(char *text, size_t size, const char *format, ...) {
    va_list list;
    va_start(list, format);
    int length = vsnprintf(text, size, format, list);
    va_end(list);
    return length;
}

static int compare_bytes(const void *left, const void *right) {
    return *(const char *)left - *(const char *)right;
}

static void library(struct area *area) {
    strcpy(area->other, "%s %.3s %*d %Lg %g %d%d%d%d%c%%");
    report("printed", print_list(area->text, 90, area->other, area->other, area->large, 5, -3, 1.5L,
                                 2.25, 1, 2, 3, 4, 'z'));
    report("cut", snprintf(area->text + 100, area->other[0] - 30, "%s", area->other));
    report("numbered", print_list(area->text + 120, 90, "%2$s %1$d", 5, area->other));
    report("appended", sprintf(area->text + 200, "12.5 %lx", 255UL));
    REQUIRE(sscanf(area->text + 200, "%Lf %x", &area->real, &area->number) == 2);
    report("scanned", (long)(area->real * area->number));
    report("parsed", strtol(area->text + 200, area->words, 10) + (area->words[0] - area->text));
    report("found", strcasestr(area->text, "%LG") - area->text + (long)strspn(area->other, "%s ."));
    qsort(area->other, 40, 1, compare_bytes);
    if (!setjmp(area->jump))
        longjmp(area->jump, 1);
    report_text("text", area->text, 2 * sizeof area->text);
}

// Forms whose address register is also their result, and forms that use the stack.
static void instructions(struct area *area) {
    void *pointer = area->text;
    __asm__("popcnt (%0), %0" : "+r"(pointer) : : "memory", "cc");
    report("counted", (long)pointer);
    area->function = labs;
    __asm__ volatile("" : : : "memory");
    report("called", area->function(-5));
    __asm__("stmxcsr %0\nldmxcsr %0" : "+m"(area->number));
    report("control", area->number & ~0x3f);
    __asm__("lea -128(%%rsp), %%rsp\npush (%1)\npop 8(%1)\nlea 128(%%rsp), %%rsp"
            : "=m"(area->text)
            : "r"(area->text)
            : "memory");
    report_text("text", area->text, sizeof area->text);
}

static void closed(struct area *area) {
    report("refused", pipe(area->ends) == -1 && errno == EFAULT);
    fflush(stdout);
    report("read", area->bytes[0]);
}

// Stores two values in turn, and counts the blocks of either share that come out as one did before.
static void blocks(struct area *area) {
    enum { STORES = 96 };
    static __int128 seen[2][STORES];
    uintptr_t block = (uintptr_t)area->bytes;
    bool is_masked = (long)block < 0;
    long repeats = 0;
    for (int i = 0; i < STORES; i++) {
        if (i % 3 == 0)
            area->bytes[5] = i & 1;
        else if (i % 3 == 1)
            *(volatile uint32_t *)(area->bytes + 6) = i & 1;
        else
            explicit_bzero((void *)(area->bytes + 1), 3);
        for (int share = 0; share <= is_masked; share++) {
            uintptr_t at = block + is_masked * MASK_BASE + share * MASK_DISTANCE;
            seen[share][i] = *(volatile __int128 *)at;
            for (int earlier = 0; earlier < i; earlier++)
                repeats += seen[share][earlier] == seen[share][i];
        }
    }
    report("repeats", repeats);
}

static __thread struct area *starting;

static void start_slowly(void) {
    usleep(20000);
    starting->starts++;
}

static void prepare_threads(struct area *area) {
    memset((void *)area->bytes, 0, (char *)&area->barrier - (char *)area->bytes);
    REQUIRE(!pthread_barrier_init(&area->barrier, NULL, THREADS));
    REQUIRE(!sem_init(&area->semaphore, 0, 1));
}

static void contend(struct area *area, int number) {
    pthread_barrier_wait(&area->barrier);
    starting = area;
    pthread_once(&area->once, start_slowly);
    REQUIRE(area->starts == 1);
    for (int round = 0; round < ROUNDS; round++) {
        REQUIRE(area->bytes[number]++ == (uint8_t)round);
        __atomic_fetch_add(&area->atomic, 1, __ATOMIC_RELAXED);
        __asm__ volatile("lock btcl %1, %0" : "+m"(area->bytes[8]) : "r"(number) : "cc");
        pthread_mutex_lock(&area->mutex);
        for (; area->guarded % THREADS != number;)
            pthread_cond_wait(&area->condition, &area->mutex);
        area->guarded++;
        pthread_cond_broadcast(&area->condition);
        pthread_mutex_unlock(&area->mutex);
    }
    sem_wait(&area->semaphore);
    usleep(1000);
    sem_post(&area->semaphore);
    for (uint32_t turn;
         (turn = __atomic_load_n(&area->turn, __ATOMIC_ACQUIRE)) != (uint32_t)number;)
        syscall(SYS_futex, &area->turn, FUTEX_WAIT_PRIVATE, turn, NULL);
    __atomic_fetch_add(&area->turn, 1, __ATOMIC_RELEASE);
    REQUIRE(syscall(SYS_futex, &area->turn, FUTEX_WAKE_PRIVATE, THREADS) >= 0);
}

static void threads(struct area *area, int number) {
    if (number < 0)
        prepare_threads(area);
    else if (number < THREADS)
        contend(area, number);
    else
        printf("atomic=%ld\nguarded=%ld\nbits=%d\n", area->atomic, area->guarded, area->bytes[8]);
}

#ifdef IN_LIBRARY
void with_area(void (*function)(void *area)) {
    struct area area;
    for (size_t i = 0; i < sizeof area; i++)
        ((char *)&area)[i] = (char)(i % 251 + 1);
    function(&area);
}

void use_in_library(const char *name, void *area, int number) {
#else
static void product(struct area *area) {
    void *pointer = area;
    __asm__ volatile("imul (%0), %0" : "+r"(pointer) : : "memory", "cc");
}

static void state(struct area *area) {
    void *aligned = (void *)(((uintptr_t)area->large + 63) & -64UL);
    __asm__ volatile("xsave (%0)" : : "r"(aligned), "a"(3), "d"(0) : "memory");
}

void use_in_program(const char *name, void *area, int number) {
#endif
    static const struct {
        const char *name;
        void (*run)(struct area *);
    } uses[] = {
        {"kernel", kernel},   {"streams", streams},
        {"library", library}, {"instructions", instructions},
        {"closed", closed},   {"blocks", blocks},
#ifndef IN_LIBRARY
        {"product", product}, {"state", state},
#endif
    };
    if (!strcmp(name, "threads"))
        threads(area, number);
    for (size_t i = 0; i < sizeof uses / sizeof *uses; i++)
        if (!strcmp(name, uses[i].name))
            uses[i].run(area);
}
