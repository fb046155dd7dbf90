// Each thread's source of masks, and its gs base.
#include "host.h"

#include <asm/prctl.h>
#include <cpuid.h>
#include <errno.h>

// As `layout.h` places it.
struct generator {
    uint64_t pad_16[2];
    uint64_t pad_key[2];
    uint64_t pad_32[4];
    uint64_t pad_64[8];
    uint64_t step_key[2];
    uint64_t xorshift[2];
};

#define AT(field, offset)                                                                          \
    _Static_assert(MASK_PAD_16 + offsetof(struct generator, field) == (offset), "layout.h")
AT(pad_key, MASK_PAD_KEY);
AT(pad_32, MASK_PAD_32);
AT(pad_64, MASK_PAD_64);
AT(step_key, MASK_STEP_KEY);
AT(xorshift, XORSHIFT_STATE);

uint8_t mask_generator;
unsigned mask_forks;

static __thread bool is_ready;

static char *own_state(void) {
    return (char *)__builtin_thread_pointer() + MASK_PAD_16;
}

void generator_seed(void) {
    int error = errno;
    struct generator *state = (struct generator *)own_state();
    // So few bytes come whole or not at all.
    while (KERNEL(getrandom, state, sizeof *state, 0) != sizeof *state)
        if (errno != EINTR)
            stop_running("masks need random bytes, and getrandom failed (%s); allow that call",
                         strerror(errno));
    for (int i = 2; i < 8; i++) {
        state->pad_32[i % 4] = state->pad_32[i % 2];
        state->pad_64[i] = state->pad_64[i % 2];
    }
    state->pad_key[0] |= 1;
    state->pad_key[1] |= 1;
    state->xorshift[0] |= 1;
    errno = error;
}

// A thread inherits the base, unless it is older than the runtime.
static bool take_gs(void) {
    uintptr_t base = 0;
    KERNEL(arch_prctl, ARCH_GET_GS, &base);
    return base == MASK_BASE || (!base && KERNEL(arch_prctl, ARCH_SET_GS, MASK_BASE) == 0);
}

#define NEEDS_GS "masked code needs the gs register, which is in use; harden without --mask"

void mask_thread_ready(void) {
    if (is_ready)
        return;
    if (!take_gs())
        stop_running(NEEDS_GS);
    generator_seed();
    is_ready = true;
}

void mask_suspend(struct mask_suspension *suspension) {
    suspension->forks = mask_forks;
    memcpy(suspension->generator, own_state(), sizeof suspension->generator);
    generator_seed();
}

// If the handler forked, the child keeps the seed that it got then.
void mask_resume(const struct mask_suspension *suspension) {
    mask_catch_up();
    if (suspension->forks == mask_forks)
        memcpy(own_state(), suspension->generator, sizeof suspension->generator);
}

const void *generator_link(void) {
    return mask_generator == MASK_GENERATOR_AES        ? mask_fresh_aes
           : mask_generator == MASK_GENERATOR_XORSHIFT ? mask_fresh_xorshift
                                                       : mask_fresh_rdrand;
}

// Some processors have claimed success and always given the same number.
static __attribute__((target("rdrnd"))) bool rdrand_varies(void) {
    unsigned long long last = 0;
    unsigned changes = 0;
    for (int try = 0; try < 100 && changes < 4; try++) {
        unsigned long long next = 0;
        if (__builtin_ia32_rdrand64_step(&next) && next != last) {
            changes++;
            last = next;
        }
    }
    return changes == 4;
}

static void require(bool is_present, const char *feature, const char *way_out) {
    if (!is_present)
        stop_starting("%s is masked, and this processor has no working %s; harden it %s",
                      program_invocation_short_name, feature, way_out);
}

static void check_processor(void) {
    unsigned unused = 0;
    unsigned basic = 0;
    unsigned extended = 0;
    __get_cpuid(1, &unused, &unused, &basic, &unused);
    __get_cpuid_count(7, 0, &unused, &extended, &unused, &unused);
    require(sealed.vectors >= VECTORS_AVX && extended & bit_AVX2, "AVX2", "without --mask");
    require(extended & bit_BMI2, "BMI2", "without --mask");
    const char *other = "with --mask-generator xorshift";
    if (mask_generator == MASK_GENERATOR_AES)
        require(basic & bit_AES, "AES-NI", other);
    if (mask_generator == MASK_GENERATOR_RDRAND)
        require(basic & bit_RDRND && rdrand_varies(), "RDRAND", other);
}

void generators_start(unsigned generator) {
    mask_generator = generator;
    check_processor();
    for (int i = 0; i < MASK_THREAD_END - MASK_PAD_16; i++)
        if (own_state()[i])
            stop_starting("masked code needs the spare part of each thread's control block, which "
                          "is in use; harden without --mask");
    if (!take_gs())
        stop_starting(NEEDS_GS);
    mask_thread_ready();
}
