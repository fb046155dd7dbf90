// Part of `host.c`'s program.
// What the host does to itself before it loads the runtime: it takes on a kernel's restrictions,
// or changes its own copy of libc to look like another build.
#include "host.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

// Makes a system call fail if its third argument has all of `bits`.
static void deny(unsigned call, unsigned bits) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, bits),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, bits, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    REQUIRE(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

static void filter_write_execute(void) {
    deny(SYS_mmap, PROT_WRITE | PROT_EXEC);
    deny(SYS_mprotect, PROT_EXEC);
    deny(SYS_pkey_mprotect, PROT_EXEC);
}

// As systemd's MemoryDenyWriteExecute does: the filter is for kernels before 6.3.
static void deny_write_execute(void) {
    enum { SET_MDWE = 65, REFUSE_EXEC_GAIN = 1 };
    if (prctl(SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0) != 0)
        filter_write_execute();
}

static void deny_proc(void) {
    deny(SYS_openat, O_WRONLY);
}

static void deny_memfd(void) {
    deny(SYS_memfd_create, 0);
}

// Leaves no free page within a jump's reach below libc.
static void crowd(void) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *wall = mmap(NULL, (size_t)4 << 30, PROT_NONE, flags, -1, 0);
    REQUIRE(wall != MAP_FAILED);
    for (char *page = wall; page >= wall;) {
        page = mmap(NULL, PAGE, PROT_NONE, flags, -1, 0);
        REQUIRE(page != MAP_FAILED);
    }
}

static void set_protection(uint8_t *at, size_t size, int protection) {
    size_t offset = (uintptr_t)at % PAGE;
    REQUIRE(mprotect(at - offset, offset + size, protection) == 0);
}

static void overwrite(uint8_t *at, const volatile uint8_t *bytes, size_t size) {
    set_protection(at, size, PROT_READ | PROT_WRITE | PROT_EXEC);
    for (size_t i = 0; i < size; i++)
        at[i] = bytes[i];
    set_protection(at, size, PROT_READ | PROT_EXEC);
}

// Spoils the padding on both sides of the exported function that holds `at`, if there is one.
static void fill_gaps_beside(const uint8_t *at) {
    static const uint8_t halt[] = {0xf4};
    Dl_info info;
    const Elf64_Sym *symbol = NULL;
    if (!dladdr1(at, &info, (void **)&symbol, RTLD_DL_SYMENT) || !symbol)
        return;
    uint8_t *entry = info.dli_saddr;
    if ((uintptr_t)(entry + symbol->st_size) % 16)
        overwrite(entry + symbol->st_size, halt, 1);
    for (uint8_t *nop = entry - 15; nop <= entry - 7; nop++)
        if (!memcmp(nop, "\x0f\x1f\x80\0\0\0", 6) || !memcmp(nop, "\x0f\x1f\x84\0\0\0", 6))
            overwrite(nop, halt, 1);
}

static void fill_own_gaps(void) {
    fill_gaps_beside(dlsym(RTLD_NEXT, "pkey_set"));
}

static void fill_all_gaps(void) {
    const uint8_t *entry = dlsym(RTLD_NEXT, "pkey_set");
    for (const uint8_t *at = entry - 256; at < entry + 384; at += 16)
        fill_gaps_beside(at);
}

// In the last bytes of the code, one of each sequence that is no instruction of glibc's.
static void plant_strays(void) {
    static const volatile uint8_t strays[] = {0x0f, 0xae, 0x28, 0x0f, 0x01, 0xef};
    struct segment code = code_of("libc.so");
    uint8_t *at = code.end + -(uintptr_t)code.end % PAGE - sizeof strays;
    overwrite(at, strays, sizeof strays);
    printf("planted=%lu\n", (uintptr_t)at - code.bias);
}

bool set_up_obstacle(const char *name) {
    static const struct {
        const char *name;
        void (*set_up)(void);
    } obstacles[] = {
        {"mdwe", deny_write_execute}, {"filter", filter_write_execute},
        {"no-proc", deny_proc},       {"no-memfd", deny_memfd},
        {"crowded", crowd},           {"no-own-gaps", fill_own_gaps},
        {"no-gaps", fill_all_gaps},   {"strays", plant_strays},
    };
    for (size_t i = 0; i < sizeof obstacles / sizeof *obstacles; i++) {
        if (!strcmp(name, obstacles[i].name)) {
            obstacles[i].set_up();
            return true;
        }
    }
    return false;
}
