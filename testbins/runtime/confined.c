// Built with: cc @compile_flags.txt confined.c probe.c libtoy.so
// Limits its own address space and system calls, as servers do, and then goes on using its key.
#include "probe.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MEGABYTE = 1 << 20, LIMIT = 200 * MEGABYTE };

static bool is_way(const char *way) {
    const char *chosen = getenv("WAY");
    return chosen && !strcmp(chosen, way);
}

static bool can_map(size_t size) {
    void *start = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return start != MAP_FAILED && munmap(start, size) == 0;
}

static void *sign(void *unused) {
    fact("signature", (long)toy_sign(key, 3));
    return unused;
}

static void limit_address_space(void) {
    struct rlimit limit = {LIMIT, LIMIT};
    REQUIRE((is_way("prlimit")   ? prlimit(getpid(), RLIMIT_AS, &limit, NULL)
             : is_way("syscall") ? syscall(SYS_setrlimit, RLIMIT_AS, &limit)
                                 : setrlimit(RLIMIT_AS, &limit)) == 0);
}

static void address_space(void) {
    limit_address_space();
    struct rlimit limit;
    REQUIRE(getrlimit(RLIMIT_AS, &limit) == 0 && setrlimit(RLIMIT_AS, &limit) == 0);
    fact("soft", (long)limit.rlim_cur / MEGABYTE);
    fact("hard", (long)limit.rlim_max / MEGABYTE);
    fact("within", can_map(LIMIT - 20 * MEGABYTE));
    fact("beyond", can_map(LIMIT));
    run_in_thread(sign);
}

static void next_program(void) {
    limit_address_space();
    execlp("sh", "sh", "-c", "echo soft=$(ulimit -Sv); echo hard=$(ulimit -Hv)", NULL);
}

#define ON(number, action)                                                                         \
    BPF_JUMP(BPF_JMP | BPF_JEQ, number, 0, 1), BPF_STMT(BPF_RET | BPF_K, action)

static void confine(void) {
    static struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        ON(SYS_read, SECCOMP_RET_ALLOW),
        ON(SYS_write, SECCOMP_RET_ALLOW),
        ON(SYS_brk, SECCOMP_RET_ALLOW),
        ON(SYS_exit_group, SECCOMP_RET_ALLOW),
        ON(SYS_madvise, SECCOMP_RET_ERRNO | EDOM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog filter = {sizeof code / sizeof *code, code};
    // This is how libseccomp asks whether the kernel has the call.
    REQUIRE(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, NULL) == -1 && errno == EFAULT);
    REQUIRE(is_way("strict") || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    REQUIRE((is_way("strict")    ? prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT)
             : is_way("syscall") ? syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter)
                                 : prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) == 0);
}

static void filtered(void) {
    // The C library makes system calls for its first output, too.
    fact("started", 1);
    confine();
    // The protected heap maps and discards an object of this size on its own.
    void *large = toy_expand(key, 40000);
    fact("readable", is_readable(large));
    toy_free(large);
    sign(NULL);
    if (is_way("strict"))
        syscall(SYS_exit, 0);
    fact("refused", madvise(NULL, 0, MADV_DONTDUMP) == -1 && errno == EDOM);
    fact("refused-directly", syscall(SYS_madvise, 0, 0, MADV_DONTDUMP) == -1 && errno == EDOM);
}

static void forbidden(void) {
    confine();
    can_map(MEGABYTE);
}

static void violation(void) {
    fact("started", 1);
    confine();
    fact("byte", *(volatile unsigned char *)key);
}

const struct test_case cases[] = {
    {"address-space", address_space}, {"next-program", next_program}, {"filtered", filtered},
    {"forbidden", forbidden},         {"violation", violation},       {0},
};
