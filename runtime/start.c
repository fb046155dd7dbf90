// Start-up. The domain's libraries depend on the runtime, so this runs before any of their code.
#include "heap.h"
#include "lockdown/hooks.h"
#include "own.h"
#include "permissions.h"
#include "sandbox/hooks.h"

#include <cpuid.h>
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

struct sealed sealed;

#define AT(type, field, offset) _Static_assert(offsetof(struct type, field) == (offset), "layout.h")
AT(sealed, key_bits, SEALED_KEY_BITS);
AT(sealed, other_bits, SEALED_OTHER_BITS);
AT(sealed, closed, SEALED_CLOSED);
AT(sealed, connection, SEALED_CONNECTION);
AT(sealed, open, SEALED_OPEN);
AT(sealed, gate_count, SEALED_GATE_COUNT);
AT(sealed, vectors, SEALED_VECTORS);
AT(sealed, uses_permissions, SEALED_USES_PERMISSIONS);
AT(sealed, gates, SEALED_GATES);
AT(sealed, stacks, SEALED_STACKS);
AT(sealed, stacks_size, SEALED_STACKS_SIZE);
AT(sealed, biases, SEALED_BIASES);
AT(sealed, program_bits, SEALED_PROGRAM_BITS);
AT(thread, level, THREAD_LEVEL);
AT(thread, verdict, THREAD_LEVEL + 1);
AT(thread, caller, THREAD_CALLER);
AT(thread, position.tops[CONNECTION], THREAD_CONNECTION_TOP);
AT(thread, position.tops[LONG_TERM], THREAD_LONG_TERM_TOP);
AT(thread, position.crossing, THREAD_CROSSING);
AT(thread, diverted_return, THREAD_DIVERTED_RETURN);
AT(thread, site_frame, THREAD_SITE_FRAME);
AT(thread, interruption, THREAD_INTERRUPTION);
AT(thread, own_diverted, THREAD_OWN_DIVERTED);
AT(thread, held, THREAD_HELD);
AT(thread, delivering, THREAD_DELIVERING);
AT(interruption, position, INTERRUPTION_POSITION);
AT(interruption, caller, INTERRUPTION_CALLER);
AT(gate_frame, rbp, GATE_FRAME_SIZE);
_Static_assert(GATE_FRAME_SIZE + sizeof(struct crossing) == INNER_FRAME_SIZE, "layout.h");

// For placement and for marking freed objects, neither of which is worth waiting for entropy.
uintptr_t random_word(void) {
    uintptr_t word = __builtin_ia32_rdtsc();
    while (getrandom(&word, sizeof word, GRND_NONBLOCK) < 0 && errno == EINTR) {
    }
    return word;
}

static uint32_t rights(enum domain domain, uint32_t denied) {
    return denied << 2 * sealed.keys[domain];
}

static bool take_keys(void) {
    for (enum domain domain = 0; domain < DOMAINS; domain++) {
        // The C library's own function fails once `harden degadget` has rewritten it.
        sealed.keys[domain] = (int)syscall(SYS_pkey_alloc, 0, PKEY_DISABLE_ACCESS);
        if (sealed.keys[domain] >= 0)
            continue;
        if (!permissions_may_serve())
            stop_starting("%s needs two memory protection keys, and pkey_alloc failed (%s); run it "
                          "where /proc/cpuinfo lists `ospke` and the call is allowed, or harden it "
                          "with --fallback mprotect",
                          program_invocation_short_name, strerror(errno));
        while (domain--)
            syscall(SYS_pkey_free, sealed.keys[domain]);
        return false;
    }
    for (enum domain domain = 0; domain < DOMAINS; domain++) {
        sealed.key_bits |= rights(domain, PKEY_DISABLE_ACCESS | PKEY_DISABLE_WRITE);
        sealed.closed |= rights(domain, PKEY_DISABLE_ACCESS);
    }
    sealed.other_bits = ~sealed.key_bits;
    sealed.connection = rights(LONG_TERM, PKEY_DISABLE_ACCESS);
    return true;
}

static void inspect_processor(void) {
    enum { XSAVE_LEAF = 0xd, PKRU_COMPONENT = 9, AVX_STATE = 0x6, AVX512_STATE = 0xe6 };
    unsigned state;
    unsigned unused;
    unsigned features;
    __cpuid(1, unused, unused, features, unused);
    if (!(features & bit_OSXSAVE))
        return;
    __asm__("xgetbv" : "=a"(state), "=d"(unused) : "c"(0));
    sealed.vectors = (state & AVX512_STATE) == AVX512_STATE ? VECTORS_AVX512
                     : (state & AVX_STATE) == AVX_STATE     ? VECTORS_AVX
                                                            : VECTORS_SSE;
    __cpuid_count(XSAVE_LEAF, PKRU_COMPONENT, state, sealed.pkru_offset, state, unused);
}

__attribute__((constructor)) static void start(void) {
    int error = errno;
    for (int index = 0; index < NEXT_COUNT; index++)
        if (!next_functions[index])
            next_find(index);
    if (!take_keys())
        permissions_start();
    inspect_processor();
    self_test();
    sealed.cookie = random_word();
    images_start();
    if (sandbox_start)
        sandbox_start();
    if (IS_MASKED)
        mask_start();
    allocator_start();
    heap_start();
    threads_start();
    log_start();
    pools_start();
    environment_start();
    system_input_start();
    if (mprotect(&sealed, sizeof sealed, PROT_READ) != 0)
        stop_starting("cannot seal the runtime's settings");
    system_start();
    if (lockdown_start)
        lockdown_start();
    handlers_start();
    errno = error;
}
