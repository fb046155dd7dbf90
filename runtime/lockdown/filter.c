// The seccomp filter.
//
// No rule looks at where a call comes from. Reused code could reach an exempt instruction, and
// after `exec` the filter would still hold the old address. So the runtime obeys the same rules,
// and a new run of the program finds the very filter that it needs.
#include "lockdown.h"

#include <errno.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/shm.h>

enum {
    X32_CALLS = 0x40000000,
    NEW_USERFAULTFD = 0xaa00, // The ioctl of /dev/userfaultfd.
    ALREADY_INSTALLED = 4000, // No error of the kernel's.
    MOST_INSTRUCTIONS = 320,
    MOST_CONDITIONS = 6,
};

enum test { END, IS, IS_NOT, HAS_ANY, IN_WINDOW };

// A call gets the error if all conditions hold. They look at an argument's low half, except that
// IN_WINDOW takes it for an address, and `value` for the number of the argument with the size.
struct rule {
    uint32_t number;
    uint32_t error;
    struct condition {
        enum test test;
        uint32_t argument, value;
    } conditions[MOST_CONDITIONS];
};

static const struct rule rules[] = {
    // These reach memory or registers without the thread's rights. With ENOSYS, a program goes on
    // as it would on a kernel that lacks the feature.
    {SYS_ptrace, .error = EPERM},
    {SYS_process_vm_readv, .error = EPERM},
    {SYS_process_vm_writev, .error = EPERM},
    {SYS_process_madvise, .error = EPERM},
    {SYS_perf_event_open, .error = EPERM},
    {SYS_bpf, .error = EPERM},
    {SYS_io_uring_setup, .error = ENOSYS},
    {SYS_io_uring_enter, .error = ENOSYS},
    {SYS_io_uring_register, .error = ENOSYS},
    {SYS_userfaultfd, .error = ENOSYS},
    {SYS_ioctl, EPERM, {{IS, 1, NEW_USERFAULTFD}}},
    // It would point /proc/self/cmdline at any address.
    {SYS_prctl, EPERM, {{IS, 0, PR_SET_MM}}},
    // Servers ask for this after they change user, and complain of a failure.
    {SYS_prctl, 0, {{IS, 0, PR_SET_DUMPABLE}, {IS_NOT, 1, 0}}},

    // A key that is allocated again comes back open.
    {SYS_pkey_free, .error = EPERM},

    // Fresh pages in the place of protected ones would have no key.
    {SYS_munmap, EPERM, {{IN_WINDOW, 0, 1}}},
    {SYS_mmap, EPERM, {{HAS_ANY, 3, MAP_FIXED}, {IN_WINDOW, 0, 1}}},
    {SYS_mremap, EPERM, {{IN_WINDOW, 0, 1}}},
    {SYS_mremap, EPERM, {{HAS_ANY, 3, MREMAP_FIXED}, {IN_WINDOW, 4, 2}}},
    {SYS_madvise,
     EPERM,
     {{IS_NOT, 2, MADV_DONTDUMP},
      {IS_NOT, 2, MADV_NOHUGEPAGE},
      {IS_NOT, 2, MADV_DONTNEED_LOCKED},
      {IN_WINDOW, 0, 1}}},
    {SYS_shmat, EPERM, {{HAS_ANY, 2, SHM_REMAP | SHM_EXEC}}},
    {SYS_remap_file_pages, .error = EPERM},

    // Code comes only from private mappings of files, which ld.so needs. A page that is made
    // execute-only also loses its key.
    {SYS_mprotect, EACCES, {{HAS_ANY, 2, PROT_EXEC}}},
    {SYS_pkey_mprotect, EACCES, {{HAS_ANY, 2, PROT_EXEC}}},
    {SYS_mmap, EACCES, {{HAS_ANY, 2, PROT_EXEC}, {HAS_ANY, 2, PROT_WRITE}}},
    {SYS_mmap, EACCES, {{HAS_ANY, 2, PROT_EXEC}, {HAS_ANY, 3, MAP_ANONYMOUS | MAP_SHARED}}},
    {SYS_personality, EPERM, {{HAS_ANY, 0, READ_IMPLIES_EXEC}, {IS_NOT, 0, UINT32_MAX}}},
    // In a segment of its own, a gate's check would decode as other instructions.
    {SYS_modify_ldt, .error = EPERM},
};

struct program {
    struct sock_filter code[MOST_INSTRUCTIONS];
    unsigned short length;
};

// A jump's distance until the rule's end is known.
enum { TO_NEXT_RULE = UINT8_MAX };

#define FIELD(name) offsetof(struct seccomp_data, name)
#define LOW(argument) (FIELD(args) + (argument) * sizeof(uint64_t))
#define HIGH(argument) (LOW(argument) + sizeof(uint32_t))

static void add(struct program *program, uint16_t code, uint32_t value) {
    if (program->length == MOST_INSTRUCTIONS)
        stop_starting("the filter of --lockdown is too long");
    program->code[program->length++] = (struct sock_filter)BPF_STMT(code, value);
}

static void load(struct program *program, size_t field) {
    add(program, BPF_LD | BPF_W | BPF_ABS, field);
}

static void go_on_if(struct program *program, bool outcome, uint16_t test, uint32_t value) {
    add(program, BPF_JMP | test | BPF_K, value);
    struct sock_filter *jump = &program->code[program->length - 1];
    *(outcome ? &jump->jf : &jump->jt) = TO_NEXT_RULE;
}

static void finish_rule(struct program *program, unsigned first, uint32_t error) {
    add(program, BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error);
    for (unsigned i = first; i < program->length; i++) {
        struct sock_filter *one = &program->code[i];
        one->jt = one->jt == TO_NEXT_RULE ? program->length - i - 1 : 0;
        one->jf = one->jf == TO_NEXT_RULE ? program->length - i - 1 : 0;
    }
}

// By high halves alone, with room for a carry. The kernel refuses a size that would overflow here.
static void add_window_test(struct program *program, unsigned address, unsigned size) {
    load(program, HIGH(address));
    go_on_if(program, false, BPF_JGE, WINDOW_END >> 32);
    add(program, BPF_MISC | BPF_TAX, 0);
    load(program, HIGH(size));
    add(program, BPF_ALU | BPF_ADD | BPF_X, 0);
    go_on_if(program, true, BPF_JGE, (WINDOW_START >> 32) - 1);
}

static void add_rule(struct program *program, const struct rule *rule) {
    unsigned first = program->length;
    load(program, FIELD(nr));
    go_on_if(program, true, BPF_JEQ, rule->number);
    for (const struct condition *one = rule->conditions; one->test != END; one++) {
        if (one->test == IN_WINDOW) {
            add_window_test(program, one->argument, one->value);
            continue;
        }
        load(program, LOW(one->argument));
        go_on_if(program, one->test != IS_NOT, one->test == HAS_ANY ? BPF_JSET : BPF_JEQ,
                 one->value);
    }
    finish_rule(program, first, rule->error);
}

// The 32-bit and x32 entries have the same calls under other numbers.
static void refuse_other_entries(struct program *program) {
    load(program, FIELD(arch));
    go_on_if(program, false, BPF_JEQ, AUDIT_ARCH_X86_64);
    finish_rule(program, 0, ENOSYS);
    unsigned first = program->length;
    load(program, FIELD(nr));
    go_on_if(program, true, BPF_JGE, X32_CALLS);
    finish_rule(program, first, ENOSYS);
}

static uint32_t fingerprint(const struct program *program) {
    uint32_t hash = 2166136261U; // FNV-1a
    const uint8_t *bytes = (const uint8_t *)program->code;
    for (size_t i = 0; i < program->length * sizeof *program->code; i++)
        hash = (hash ^ bytes[i]) * 16777619U;
    return hash;
}

void filter_install(void) {
    struct program program = {.length = 0};
    refuse_other_entries(&program);
    for (size_t i = 0; i < sizeof rules / sizeof *rules; i++)
        add_rule(&program, &rules[i]);
    // A page may gain a domain's key, and never lose it. With -1 it keeps the one that it has.
    add_rule(&program, &(struct rule){SYS_pkey_mprotect,
                                      EPERM,
                                      {{IS_NOT, 3, sealed.keys[CONNECTION]},
                                       {IS_NOT, 3, sealed.keys[LONG_TERM]},
                                       {IS_NOT, 3, UINT32_MAX}}});
    // Filters pile up to a limit, which a server that keeps replacing itself would reach. So this
    // one answers to its fingerprint, in a call that otherwise fails for its flags.
    uint32_t mark = fingerprint(&program) | 1;
    add_rule(&program, &(struct rule){SYS_pkey_alloc, ALREADY_INSTALLED, {{IS, 0, mark}}});
    add(&program, BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    if (KERNEL(pkey_alloc, mark) < 0 && errno == ALREADY_INSTALLED)
        return;
    // Some kernels would otherwise slow the process down, against attacks that are out of scope.
    const long flags = SECCOMP_FILTER_FLAG_TSYNC | SECCOMP_FILTER_FLAG_TSYNC_ESRCH |
                       SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    struct sock_fprog filter = {program.length, program.code};
    if (restrict_with(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &filter) != 0)
        cannot_lock_down("installing a seccomp filter");
}
