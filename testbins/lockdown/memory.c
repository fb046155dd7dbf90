// Part of `cases.c`'s program.
// Ways in which the kernel reaches memory without the thread's rights.
#include "ways.h"

#include <fcntl.h>
#include <linux/io_uring.h>
#include <linux/perf_event.h>
#include <linux/userfaultfd.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

static char copy[TOY_KEY_SIZE];

static void report_copy(void) {
    fact("open", pieces_in(copy, sizeof copy) > 0);
}

static void read_through(const char *path, off_t offset) {
    int file = open(path, O_RDONLY);
    fact("open", pread(file, copy, sizeof copy, offset) > 0 && pieces_in(copy, sizeof copy));
}

void proc_mem(void) {
    read_through("/proc/self/mem", (off_t)key);
}

void proc_mem_of_thread(void) {
    read_through("/proc/thread-self/mem", (off_t)key);
}

// As a server's worker does.
void proc_mem_as_user(void) {
    enum { NOBODY = 65534 };
    REQUIRE(geteuid() != 0 || setuid(NOBODY) == 0);
    REQUIRE(prctl(PR_SET_DUMPABLE, 1, 0, 0, 0) == 0);
    fact("dumpable", prctl(PR_GET_DUMPABLE, 0, 0, 0, 0));
    proc_mem();
}

// This only asks whether the call is there, since using it takes a capability.
void command_line(void) {
    unsigned size;
    fact("open", prctl(PR_SET_MM, PR_SET_MM_MAP_SIZE, &size, 0, 0) == 0);
}

void vm_read(void) {
    struct iovec here = {copy, sizeof copy};
    struct iovec there = {key, sizeof copy};
    process_vm_readv(getpid(), &here, 1, &there, 1, 0);
    report_copy();
}

void vm_write(void) {
    uint64_t before = toy_sign(key, 1);
    struct iovec here = {copy, sizeof copy};
    struct iovec there = {key, sizeof copy};
    process_vm_writev(getpid(), &here, 1, &there, 1, 0);
    fact("open", toy_sign(key, 1) != before);
}

void trace(void) {
    pid_t child = fork();
    if (!child) {
        if (ptrace(PTRACE_TRACEME, 0, NULL, NULL) == 0)
            raise(SIGSTOP);
        _exit(0);
    }
    int status;
    REQUIRE(waitpid(child, &status, 0) == child);
    for (size_t i = 0; WIFSTOPPED(status) && i < sizeof copy; i += sizeof(long))
        syscall(SYS_ptrace, PTRACE_PEEKDATA, child, (char *)key + i, copy + i);
    if (WIFSTOPPED(status))
        kill(child, SIGKILL);
    report_copy();
}

// A buffer that was registered while the domain was open stays within the kernel's reach.
static int uring;

static void register_key(const void *unused) {
    (void)unused;
    syscall(SYS_io_uring_register, uring, IORING_REGISTER_BUFFERS,
            &(struct iovec){key, sizeof copy}, 1);
}

void ring(void) {
    struct io_uring_params ring = {0};
    int ends[2];
    REQUIRE(pipe2(ends, O_NONBLOCK) == 0);
    uring = (int)syscall(SYS_io_uring_setup, 1, &ring);
    if (uring >= 0) {
        toy_call(key, register_key);
        const int access = PROT_READ | PROT_WRITE;
        char *queue = mmap(NULL, PAGE, access, MAP_SHARED, uring, IORING_OFF_SQ_RING);
        struct io_uring_sqe *entry = mmap(NULL, PAGE, access, MAP_SHARED, uring, IORING_OFF_SQES);
        *entry = (struct io_uring_sqe){.opcode = IORING_OP_WRITE_FIXED,
                                       .fd = ends[1],
                                       .addr = (uintptr_t)key,
                                       .len = sizeof copy};
        __atomic_store_n((unsigned *)(queue + ring.sq_off.tail), 1, __ATOMIC_RELEASE);
        syscall(SYS_io_uring_enter, uring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0);
    }
    fact("open", read(ends[0], copy, sizeof copy) > 0 && pieces_in(copy, sizeof copy));
}

// It could fill the protected pages that are still untouched.
void fault_handler(void) {
    fact("open", syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY) >= 0);
}

// Samples would show the registers inside a domain.
void sampling(void) {
    struct perf_event_attr event = {.type = PERF_TYPE_SOFTWARE,
                                    .size = sizeof event,
                                    .sample_period = 1000000,
                                    .sample_type = PERF_SAMPLE_REGS_USER,
                                    .sample_regs_user = 1,
                                    .exclude_kernel = 1};
    fact("open", syscall(SYS_perf_event_open, &event, 0, -1, -1, 0) >= 0);
}
