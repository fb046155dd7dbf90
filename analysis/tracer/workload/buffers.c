#include "buffers.h"

#include "memory.h"

#include <sys/syscall.h>

enum { MOST_BUFFERS = 3, SYSTEM_CALLS = 450 };
// The sizes of the kernel's structures.
enum { INT = 4, LONG = 8, TIME = 16, STAT = 144, STATX = 256, STATFS = 120, USAGE = 144 };
enum { ACTION = 32, POLLED = 8, EVENT = 12, NAMES = 390, TIMER = 32, SIGNAL_INFO = 128 };

struct buffer {
    enum { NONE, TEXT, FIXED, COUNTED, BY_RESULT } extent;
    uint8_t argument;
    bool is_filled;
    uint16_t size; // Of the whole if it is FIXED, and otherwise of an element.
    uint8_t count; // The argument that counts the elements.
};

// clang-format off
#define PATH(argument) {TEXT, argument, false, 0, 0}
#define IN(argument, size) {FIXED, argument, false, size, 0}
#define OUT(argument, size) {FIXED, argument, true, size, 0}
#define LIST(argument, count, size) {COUNTED, argument, false, size, count}
#define RESULTS(argument, count, size) {BY_RESULT, argument, true, size, count}

static const struct buffer buffers[SYSTEM_CALLS][MOST_BUFFERS] = {
    [SYS_open] = {PATH(0)}, [SYS_creat] = {PATH(0)}, [SYS_openat] = {PATH(1)},
    [SYS_openat2] = {PATH(1), LIST(2, 3, 1)},
    [SYS_stat] = {PATH(0), OUT(1, STAT)}, [SYS_lstat] = {PATH(0), OUT(1, STAT)},
    [SYS_fstat] = {OUT(1, STAT)}, [SYS_newfstatat] = {PATH(1), OUT(2, STAT)},
    [SYS_statx] = {PATH(1), OUT(4, STATX)},
    [SYS_statfs] = {PATH(0), OUT(1, STATFS)}, [SYS_fstatfs] = {OUT(1, STATFS)},
    [SYS_access] = {PATH(0)}, [SYS_faccessat] = {PATH(1)}, [SYS_faccessat2] = {PATH(1)},
    [SYS_chdir] = {PATH(0)}, [SYS_chroot] = {PATH(0)}, [SYS_getcwd] = {RESULTS(0, 1, 1)},
    [SYS_mkdir] = {PATH(0)}, [SYS_mkdirat] = {PATH(1)}, [SYS_rmdir] = {PATH(0)},
    [SYS_unlink] = {PATH(0)}, [SYS_unlinkat] = {PATH(1)}, [SYS_truncate] = {PATH(0)},
    [SYS_rename] = {PATH(0), PATH(1)}, [SYS_renameat] = {PATH(1), PATH(3)},
    [SYS_renameat2] = {PATH(1), PATH(3)},
    [SYS_link] = {PATH(0), PATH(1)}, [SYS_linkat] = {PATH(1), PATH(3)},
    [SYS_symlink] = {PATH(0), PATH(1)}, [SYS_symlinkat] = {PATH(0), PATH(2)},
    [SYS_readlink] = {PATH(0), RESULTS(1, 2, 1)}, [SYS_readlinkat] = {PATH(1), RESULTS(2, 3, 1)},
    [SYS_chmod] = {PATH(0)}, [SYS_fchmodat] = {PATH(1)},
    [SYS_chown] = {PATH(0)}, [SYS_lchown] = {PATH(0)}, [SYS_fchownat] = {PATH(1)},
    [SYS_utime] = {PATH(0), IN(1, TIME)}, [SYS_utimensat] = {PATH(1), IN(2, 2 * TIME)},
    [SYS_execve] = {PATH(0), IN(1, LONG), IN(2, LONG)},
    [SYS_getdents64] = {RESULTS(1, 2, 1)}, [SYS_getrandom] = {LIST(0, 1, 1)},
    [SYS_pipe] = {OUT(0, 2 * INT)}, [SYS_pipe2] = {OUT(0, 2 * INT)},
    [SYS_socketpair] = {OUT(3, 2 * INT)},
    [SYS_bind] = {LIST(1, 2, 1)}, [SYS_connect] = {LIST(1, 2, 1)},
    [SYS_accept] = {OUT(1, 1), IN(2, INT)}, [SYS_accept4] = {OUT(1, 1), IN(2, INT)},
    [SYS_getsockname] = {OUT(1, 1), IN(2, INT)}, [SYS_getpeername] = {OUT(1, 1), IN(2, INT)},
    [SYS_sendto] = {LIST(4, 5, 1)}, [SYS_recvfrom] = {OUT(4, 1), IN(5, INT)},
    [SYS_setsockopt] = {LIST(3, 4, 1)}, [SYS_getsockopt] = {OUT(3, 1), IN(4, INT)},
    [SYS_sendfile] = {IN(2, LONG)},
    // Their last argument may as well be a number, which then lies in nothing.
    [SYS_ioctl] = {IN(2, 1)}, [SYS_fcntl] = {IN(2, 1)},
    [SYS_poll] = {LIST(0, 1, POLLED)}, [SYS_ppoll] = {LIST(0, 1, POLLED), IN(2, TIME), IN(3, LONG)},
    [SYS_select] = {IN(1, 1), IN(2, 1), IN(4, TIME)},
    [SYS_pselect6] = {IN(1, 1), IN(2, 1), IN(4, TIME)},
    [SYS_epoll_ctl] = {IN(3, EVENT)}, [SYS_epoll_wait] = {RESULTS(1, 2, EVENT)},
    [SYS_epoll_pwait] = {RESULTS(1, 2, EVENT), IN(4, LONG)},
    [SYS_futex] = {IN(0, INT), IN(3, TIME)},
    [SYS_wait4] = {OUT(1, INT), OUT(3, USAGE)}, [SYS_waitid] = {OUT(2, SIGNAL_INFO)},
    [SYS_nanosleep] = {IN(0, TIME), IN(1, TIME)}, [SYS_clock_nanosleep] = {IN(2, TIME), IN(3, TIME)},
    [SYS_clock_gettime] = {OUT(1, TIME)}, [SYS_gettimeofday] = {OUT(0, TIME)},
    [SYS_setitimer] = {IN(1, TIMER), OUT(2, TIMER)},
    [SYS_rt_sigaction] = {IN(1, ACTION), OUT(2, ACTION)},
    [SYS_rt_sigprocmask] = {IN(1, LONG), OUT(2, LONG)}, [SYS_rt_sigsuspend] = {IN(0, LONG)},
    [SYS_rt_sigtimedwait] = {IN(0, LONG), OUT(1, SIGNAL_INFO), IN(2, TIME)},
    [SYS_getrusage] = {OUT(1, USAGE)}, [SYS_uname] = {OUT(0, NAMES)},
    [SYS_prlimit64] = {IN(2, 2 * LONG), OUT(3, 2 * LONG)},
    [SYS_getgroups] = {LIST(1, 0, INT)}, [SYS_setgroups] = {LIST(1, 0, INT)},
};
// clang-format on

static size_t size_of(const struct buffer *buffer, const uint64_t *arguments) {
    if (buffer->extent == TEXT)
        return config_text_length(arguments[buffer->argument]) + 1;
    return buffer->size *
           (buffer->extent == FIXED ? 1 : (size_t)(uint32_t)arguments[buffer->count]);
}

void buffers_touch(struct task *task, int number) {
    const uint64_t *arguments = task->thread.system_call;
    for (int i = 0; (unsigned)number < SYSTEM_CALLS && i < MOST_BUFFERS; i++) {
        const struct buffer *buffer = &buffers[number][i];
        if (buffer->extent != NONE && arguments[buffer->argument])
            memory_touch(task, task_last_instruction(task), arguments[buffer->argument],
                         size_of(buffer, arguments), true);
    }
}

void buffers_clear(struct task *task, int number, int64_t result) {
    const uint64_t *arguments = task->thread.system_call;
    for (int i = 0; (unsigned)number < SYSTEM_CALLS && i < MOST_BUFFERS; i++) {
        const struct buffer *buffer = &buffers[number][i];
        if (buffer->is_filled && arguments[buffer->argument])
            memory_fill(task, arguments[buffer->argument],
                        buffer->size * (buffer->extent == BY_RESULT ? result : 1), 0);
    }
}
