// Built with: cc @compile_flags.txt timed.c probe.c libtoy.so
// The CPU time of a call into the library that does next to nothing, for the benchmarks.
#include "probe.h"

#include <time.h>

enum { CALLS = 20000 };

static long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void calls(void) {
    long start = nanoseconds();
    for (int i = 0; i < CALLS; i++)
        toy_multiply(i, i);
    fact("nanoseconds", (nanoseconds() - start) / CALLS);
}

const struct test_case cases[] = {{"calls", calls}, {0}};
