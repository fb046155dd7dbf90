// A program's seccomp filter knows nothing of the runtime's system calls, and would kill it for
// them. So each filter gets a prefix that allows those, and only from `kernel_call`. Reused code
// can reach that instruction too, so the rules grant no new code, file or descriptor.
#include "system_entries.h"

#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/futex.h>
#include <linux/seccomp.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>
#include <unwind.h>

#define EXACTLY UINT32_MAX

// A call is allowed if, for both conditions, the argument's bits under the mask have that value.
static const struct rule {
    uint32_t number;
    struct condition {
        uint32_t argument, mask, value;
    } conditions[2];
    bool only_for_log;
    bool only_without_keys;
    bool only_for_sandbox;
} rules[] = {
    {SYS_mmap, .conditions = {{2, EXACTLY, PROT_NONE}, {3, MAP_ANONYMOUS, MAP_ANONYMOUS}}},
    {SYS_mprotect, .conditions = {{2, PROT_EXEC, 0}}},
    {SYS_pkey_mprotect, .conditions = {{2, PROT_EXEC, 0}}},
    {SYS_madvise, .conditions = {{2, EXACTLY, MADV_DONTDUMP}}},
    {SYS_madvise, .conditions = {{2, EXACTLY, MADV_NOHUGEPAGE}}},
    {SYS_madvise, .conditions = {{2, EXACTLY, MADV_DONTNEED_LOCKED}}},
    {SYS_prlimit64, .conditions = {{0, EXACTLY, 0}, {1, EXACTLY, RLIMIT_AS}}},
    {SYS_write, .conditions = {{0, EXACTLY, STDERR_FILENO}}},
    {.number = SYS_mlock2},
    {.number = SYS_munlock},
    {.number = SYS_rt_sigaction},
    {.number = SYS_rt_sigprocmask},
#ifdef MASKED
    {.number = SYS_munmap},
#endif
    {SYS_madvise, .conditions = {{2, EXACTLY, MADV_DONTNEED}}, .only_for_sandbox = true},
    {SYS_munmap, .only_for_sandbox = true},
#ifdef KEYED
    {SYS_mmap, .conditions = {{2, PROT_EXEC, 0}, {3, MAP_ANONYMOUS, MAP_ANONYMOUS}}},
    {.number = SYS_mremap},
    {.number = SYS_munmap},
    {.number = SYS_madvise},
    {.number = SYS_getpid},
#endif
    {SYS_write, .only_for_log = true},
    {SYS_fstat, .only_for_log = true},
    {SYS_futex, .conditions = {{1, ~(uint32_t)FUTEX_WAKE, FUTEX_WAIT_PRIVATE}},
     .only_without_keys = true},
};

// A fault that the runtime admits ends in the C library's return from a signal.
static const uint32_t allowed_anywhere[] = {
    SYS_rt_sigreturn,
#ifdef MASKED
    SYS_sched_yield,
#endif
};

enum {
    ANYWHERE = sizeof allowed_anywhere / sizeof *allowed_anywhere,
    RULES = sizeof rules / sizeof *rules,
    // In instructions.
    TEST = 3,
    RULE = 3 * TEST + 1,
    PREFIX = 3 * TEST + ANYWHERE * (TEST + 1) + RULES * RULE + 1,
};
_Static_assert(PREFIX <= UINT8_MAX, "a jump must reach the prefix's end");

#define FIELD(name) offsetof(struct seccomp_data, name)
#define STATEMENT(code, value) ((struct sock_filter)BPF_STMT(code, value))
#define ALLOW STATEMENT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

// Each of these writes at `at`, and returns where to go on.
static struct sock_filter *require(struct sock_filter *at, size_t field, uint32_t mask,
                                   uint32_t value, const struct sock_filter *otherwise) {
    at[0] = STATEMENT(BPF_LD | BPF_W | BPF_ABS, field);
    at[1] = STATEMENT(BPF_ALU | BPF_AND | BPF_K, mask);
    at[2] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, value, 0, otherwise - at - TEST);
    return at + TEST;
}

static struct sock_filter *allow_anywhere(struct sock_filter *at, uint32_t number) {
    at = require(at, FIELD(nr), EXACTLY, number, at + TEST + 1);
    *at = ALLOW;
    return at + 1;
}

static struct sock_filter *allow(struct sock_filter *at, const struct rule *rule) {
    struct sock_filter *next = at + RULE;
    at = require(at, FIELD(nr), EXACTLY, rule->number, next);
    for (const struct condition *one = rule->conditions; one < rule->conditions + 2; one++)
        at = require(at, FIELD(args) + one->argument * sizeof(uint64_t), one->mask, one->value,
                     next);
    bool is_idle = (rule->only_for_log && !sealed.log_name) ||
                   (rule->only_without_keys && !sealed.uses_permissions) ||
                   (rule->only_for_sandbox && !sealed.sandbox_space);
    *at = is_idle ? STATEMENT(BPF_JMP | BPF_JA, 0) : ALLOW;
    return next;
}

static void write_prefix(struct sock_filter *at) {
    struct sock_filter *last = at + PREFIX - 1;
    uintptr_t place = (uintptr_t)kernel_call_return;
    at = require(at, FIELD(arch), EXACTLY, AUDIT_ARCH_X86_64, last);
    for (unsigned i = 0; i < ANYWHERE; i++)
        at = allow_anywhere(at, allowed_anywhere[i]);
    at = require(at, FIELD(instruction_pointer), EXACTLY, place, last);
    at = require(at, FIELD(instruction_pointer) + sizeof(uint32_t), EXACTLY, place >> 32, last);
    for (const struct rule *rule = rules; rule < rules + RULES; rule++)
        at = allow(at, rule);
    // A filter starts with 0 in its accumulator.
    *last = STATEMENT(BPF_LD | BPF_IMM, 0);
}

static _Unwind_Reason_Code stop_at_once(struct _Unwind_Context *context, void *unused) {
    (void)context, (void)unused;
    return _URC_END_OF_STACK;
}

// For both calls, the filter is the third argument.
static long install(long number, long first, long second, const struct sock_fprog *theirs) {
    // Programs pass no filter, or an empty one, to learn what the kernel supports.
    if (!theirs || !theirs->filter || !theirs->len || theirs->len > BPF_MAXINSNS)
        return program_call(number, first, second, theirs, 0L, 0L);
    if (theirs->len > BPF_MAXINSNS - PREFIX) {
        say("a seccomp filter is too long to extend, and may stop the runtime's system calls");
        return program_call(number, first, second, theirs, 0L, 0L);
    }
    // The unwinder calls `futex` on its first use, which would otherwise be after a fault.
    _Unwind_Backtrace(stop_at_once, NULL);
    struct sock_filter code[PREFIX + theirs->len];
    write_prefix(code);
    memcpy(code + PREFIX, theirs->filter, theirs->len * sizeof *code);
    struct sock_fprog ours = {PREFIX + theirs->len, code};
    return program_call(number, first, second, &ours, 0L, 0L);
}

// Strict mode has no filter to extend, so one that allows the same takes its place.
static long install_strict(void) {
    enum { CALLS = 3, LENGTH = TEST + CALLS * (TEST + 1) + 1 };
    static const uint32_t numbers[CALLS] = {SYS_read, SYS_write, SYS_exit};
    struct sock_filter code[LENGTH];
    struct sock_filter *at =
        require(code, FIELD(arch), EXACTLY, AUDIT_ARCH_X86_64, &code[LENGTH - 1]);
    for (unsigned i = 0; i < CALLS; i++)
        at = allow_anywhere(at, numbers[i]);
    *at = STATEMENT(BPF_RET | BPF_K, SECCOMP_RET_KILL_THREAD);
    program_call(SYS_prctl, (long)PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L);
    return install(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &(struct sock_fprog){LENGTH, code});
}

long filters_call(long number, long first, long second, long third, long fourth, long fifth) {
    bool is_prctl = (int)number == SYS_prctl;
    bool sets_mode = is_prctl && (int)first == PR_SET_SECCOMP;
    if (is_prctl ? sets_mode && second == SECCOMP_MODE_FILTER
                 : (int)first == SECCOMP_SET_MODE_FILTER)
        return install(number, first, second, (const struct sock_fprog *)third);
    if (is_prctl ? sets_mode && second == SECCOMP_MODE_STRICT
                 : (int)first == SECCOMP_SET_MODE_STRICT && !(int)second && !third)
        return install_strict();
    return program_call(number, first, second, third, fourth, fifth);
}

EXPORT int prctl(int option, ...) {
    long values[4];
    va_list arguments;
    va_start(arguments, option);
    for (unsigned i = 0; i < 4; i++)
        values[i] = va_arg(arguments, long);
    va_end(arguments);
    return (int)filters_call(SYS_prctl, option, values[0], values[1], values[2], values[3]);
}
