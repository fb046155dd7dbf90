// Built with: cc @compile_flags.txt flow.c driver.c
// Control flow that moved code must keep. Each case takes STEPS bytes from an object of 64.
#include "driver.h"

#include <setjmp.h>
#include <signal.h>
#include <string.h>

enum { SIZE = 64 };

static unsigned char *bytes;
static long steps;
static volatile long total;

static void prepare(void) {
    bytes = (unsigned char *)filled(SIZE, 0);
    for (int i = 0; i < SIZE; i++)
        bytes[i] = i * 37 + i / 8;
    steps = setting("STEPS");
}

static void switches(void) {
    prepare();
    unsigned long sum = 1;
    for (long i = 0; i < steps; i++) {
        switch (i % 7) {
        case 0:
            sum += bytes[i];
            break;
        case 1:
            sum *= bytes[i] | 1;
            break;
        case 2:
            sum ^= bytes[i];
            __attribute__((fallthrough));
        case 3:
            sum -= bytes[i / 2] + bytes[i];
            break;
        case 4:
            bytes[i] += sum;
            break;
        case 5:
            sum <<= bytes[i] & 3;
            break;
        default:
            sum /= bytes[i] % 3 + 1;
        }
    }
    fact("total", (long)sum);
}

static void computed_gotos(void) {
    static const void *const labels[] = {&&add, &&multiply, &&store};
    prepare();
    unsigned long sum = 1;
    long i = -1;
#define NEXT goto *(++i < steps ? labels[(sum + i) % 3] : &&done) // NOLINT: a statement.
    NEXT;
add:
    sum += bytes[i];
    NEXT;
multiply:
    sum *= bytes[i] | 1;
    NEXT;
store:
    bytes[i] ^= sum++;
    NEXT;
done:
    fact("total", (long)sum);
}

static jmp_buf resume;

static __attribute__((noipa)) void leave(long step) {
    longjmp(resume, (int)step + 1);
}

static void long_jumps(void) {
    prepare();
    for (volatile long i = 0; i < steps; i++) {
        if (setjmp(resume))
            total += bytes[i];
        else
            leave(i);
    }
    fact("total", total);
}

static void on_signal(int number) {
    static long step;
    total += number * bytes[step++];
}

static void signals(void) {
    prepare();
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal}, NULL);
    for (long i = 0; i < steps; i++)
        raise(SIGUSR1);
    fact("total", total);
}

static int by_byte(const void *first, const void *second) {
    return bytes[*(const int *)first] - bytes[*(const int *)second];
}

static void callbacks(void) {
    prepare();
    int order[2 * SIZE] = {0};
    for (int i = 0; i < steps; i++)
        order[i] = i;
    qsort(order, steps, sizeof *order, by_byte);
    fact("total", order[SIZE / 2]);
}

// The carry flag and the red zone are in use across the accesses, so a check may change neither.
static __attribute__((noipa)) long add_with_carry(const unsigned char *at, long count) {
    long sum = 0;
    __asm__("movq $5, -8(%%rsp)\n movq $7, -128(%%rsp)\n stc\n"
            "1: movzbl (%1), %%edx\n adc %%dl, %b0\n lea 1(%1), %1\n dec %2\n jnz 1b\n"
            "adc -8(%%rsp), %0\n add -128(%%rsp), %0"
            : "+q"(sum), "+r"(at), "+r"(count)
            :
            : "rdx", "memory");
    return sum;
}

static void live_flags(void) {
    prepare();
    fact("total", add_with_carry(bytes, steps));
}

// The loop's bound exceeds the object, so a check of its whole range would be a false alarm.
static void early_exit(void) {
    prepare();
    long sum = 0;
    for (long i = 0; i < 1000; i++) {
        sum += bytes[i];
        if (++total == steps)
            break;
    }
    fact("total", sum);
}

const struct test_case cases[] = {
    {"switches", switches},     {"computed-gotos", computed_gotos},
    {"long-jumps", long_jumps}, {"signals", signals},
    {"callbacks", callbacks},   {"live-flags", live_flags},
    {"early-exit", early_exit}, {0},
};
