// Built with: cc @compile_flags.txt -shared -fPIC vectors.c
// The lazy binder runs these functions' resolvers, which wipe the registers that hold arguments.
// So the answers are right only if the binder restores them.
#include "host.h"

#include <cpuid.h>

static void wipe_vectors(void) {
    unsigned features;
    unsigned unused;
    __cpuid(1, unused, unused, features, unused);
    if (features & bit_AVX)
        __asm__ volatile("vzeroall");
    else
        __asm__ volatile(".irp n, 0, 1, 2, 3, 4, 5, 6, 7\n pxor %xmm\\n, %xmm\\n\n .endr");
}

static double narrow_sum(double a, double b, double c, double d, double e, double f, double g,
                         double h) {
    return a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h;
}

__attribute__((target("avx"))) static double wide_sum(long a, long b, long c, long d, wide first,
                                                      wide second) {
    wide product = first * second;
    return a * product[0] + b * product[1] + c * product[2] + d * product[3];
}

__attribute__((used)) static __typeof__(&weigh) choose_narrow(void) {
    wipe_vectors();
    return narrow_sum;
}

__attribute__((used)) static __typeof__(&weigh_wide) choose_wide(void) {
    wipe_vectors();
    return wide_sum;
}

__typeof__(weigh) weigh __attribute__((ifunc("choose_narrow")));
__typeof__(weigh_wide) weigh_wide __attribute__((ifunc("choose_wide")));
