// Tries what the runtime assumes of the kernel and the processor, before any secret depends on it.
// An emulator, a hypervisor or a filter may hand out keys and then not honour them.
#include "faults.h"
#include "signals.h"

#include <errno.h>
#include <sys/mman.h>

// Debuggers pass it on in silence, and by default it does nothing.
enum { TEST_SIGNAL = SIGURG, HAS_RESTORER = 0x04000000 };

static __thread volatile enum { IDLE, AWAITED, RIGHTS_SAVED, RIGHTS_MISSING } progress;

static void require(bool holds, const char *otherwise) {
    if (!holds)
        stop_starting("%s cannot be protected here: %s; run it on Linux %s or later, outside any "
                      "emulator or filter that imitates protection keys",
                      program_invocation_short_name, otherwise, OLDEST_KERNEL);
}

static uint32_t rights_now(void) {
    uint32_t rights;
    __asm__ volatile("rdpkru" : "=a"(rights) : "c"(0) : "rdx");
    return rights & sealed.key_bits;
}

// The kernel copies with the thread's rights, so the processor answers without a signal.
static bool is_readable(const void *page) {
    return KERNEL(rt_sigprocmask, SIG_BLOCK, page, NULL, KERNEL_SIGSET_SIZE) == 0;
}

// Opens the domains if they were closed and closes them otherwise, as a single step does.
static void toggle_rights(int number, siginfo_t *info, void *context) {
    (void)number, (void)info;
    if (progress != AWAITED)
        return;
    struct signal_frame *frame = (void *)((char *)context - offsetof(struct signal_frame, context));
    const char *vectors = (const char *)context_of(frame)->uc_mcontext.fpregs;
    const struct _fpx_sw_bytes *sizes = (const void *)(vectors + XSAVE_SOFTWARE_BYTES);
    progress = RIGHTS_MISSING;
    if (!vectors || sizes->magic1 != FP_XSTATE_MAGIC1 ||
        sizes->xstate_size < sealed.pkru_offset + sizeof(uint32_t))
        return;
    *faults_saved_pkru(frame) ^= sealed.closed;
    progress = RIGHTS_SAVED;
}

static void toggle_by_signal(uint32_t expected) {
    progress = AWAITED;
    KERNEL(tgkill, KERNEL(getpid, 0), KERNEL(gettid, 0), TEST_SIGNAL);
    require(progress != AWAITED, "a signal that it sent to itself with tgkill did not arrive");
    require(progress == RIGHTS_SAVED && rights_now() == expected,
            "a signal's frame does not save and restore the rights to keys");
    progress = IDLE;
}

static void try_signals(const char *page) {
    const unsigned long others = ~(1UL << (TEST_SIGNAL - 1));
    const struct kernel_action ours = {toggle_rights, SA_SIGINFO | SA_RESTART | HAS_RESTORER,
                                       kernel_signal_return, ~0UL};
    struct kernel_action action;
    unsigned long mask;
    KERNEL(rt_sigaction, TEST_SIGNAL, &ours, &action, KERNEL_SIGSET_SIZE);
    KERNEL(rt_sigprocmask, SIG_SETMASK, &others, &mask, KERNEL_SIGSET_SIZE);
    toggle_by_signal(sealed.open);
    require(is_readable(page), "a page stays closed while its key is open");
    toggle_by_signal(sealed.closed);
    KERNEL(rt_sigaction, TEST_SIGNAL, &action, NULL, KERNEL_SIGSET_SIZE);
    KERNEL(rt_sigprocmask, SIG_SETMASK, &mask, NULL, KERNEL_SIGSET_SIZE);
}

// harden's tracer makes signal frames and code of its own. It says that it is there with a result
// that no kernel or seccomp filter can give. See `analysis/tracer/leaks/hardened.c`.
bool is_under_tracer(void) {
    return KERNEL(pkey_mprotect, NULL, 0, PROT_NONE, 0) == 1;
}

void self_test(void) {
    if (sealed.uses_permissions || is_under_tracer())
        return;
    require(sealed.pkru_offset, "the processor does not save the rights to keys with XSAVE");
    require(rights_now() == sealed.closed, "pkey_alloc did not give two closed keys");
    char *page = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED)
        stop_starting("no memory for the self-test; raise `ulimit -v`");
    for (enum domain domain = 0; domain < DOMAINS; domain++) {
        require(pages_assign(domain, page, PAGE, PROT_READ), "pkey_mprotect is refused");
        require(!is_readable(page), "a page can be read while its key is closed");
    }
    require(KERNEL(madvise, page, PAGE, MADV_DONTDUMP) == 0,
            "madvise cannot keep pages out of core dumps");
    try_signals(page);
    KERNEL(munmap, page, PAGE);
}
