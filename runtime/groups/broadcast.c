// Brings every thread's PKRU up to date. Any doubt is reported, and the caller then turns to page
// permissions.
#include "groups.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/single_threaded.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SIGNAL (SIGRTMAX - 1)

enum { PATIENCE_NS = 200000000, SECOND_NS = 1000000000, RESPITE = 64 };

static bool has_signal(void) {
    struct sigaction action;
    if (sigaction(SIGNAL, NULL, &action) != 0)
        return false;
    if (action.sa_handler != SIG_DFL)
        return action.sa_sigaction == answer_signal;
    action = (struct sigaction){.sa_sigaction = answer_signal, .sa_flags = SA_SIGINFO | SA_RESTART};
    sigfillset(&action.sa_mask);
    return sigaction(SIGNAL, &action, NULL) == 0;
}

// The C library's own calls could cancel the thread while it has the lock.
static bool read_about(const struct member *member, const char *name, char *text, size_t size) {
    snprintf(text, size, "/proc/self/task/%d/%s", member->id, name);
    long file = syscall(SYS_openat, AT_FDCWD, text, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return false;
    long length = syscall(SYS_read, file, text, size - 1);
    syscall(SYS_close, file);
    text[length > 0 ? length : 0] = 0;
    return length > 0;
}

// Whether the system call that /proc describes would go on after a handler.
static bool survives_signal(char *description) {
    if (strncmp(description, "running", strlen("running")) == 0)
        return true;
    long number = strtol(description, &description, 10);
    unsigned long fourth = 0;
    for (int i = 0; i < 4; i++)
        fourth = strtoul(description, &description, 16);
    static const short failing[] = {
        SYS_nanosleep,    SYS_clock_nanosleep, SYS_pause,          SYS_poll,
        SYS_ppoll,        SYS_select,          SYS_pselect6,       SYS_epoll_wait,
        SYS_epoll_pwait,  SYS_epoll_pwait2,    SYS_rt_sigsuspend,  SYS_rt_sigtimedwait,
        SYS_msgrcv,       SYS_msgsnd,          SYS_semop,          SYS_semtimedop,
        SYS_io_getevents, SYS_io_uring_enter,  SYS_restart_syscall};
    for (size_t i = 0; i < sizeof failing / sizeof *failing; i++)
        if (number == failing[i])
            return false;
    return number != SYS_futex || !fourth;
}

// /proc is slow, so a thread is examined only until it is found to take the signal.
static bool examine(struct member *member) {
    char text[PAGE];
    if (read_about(member, "syscall", text, sizeof text) && !survives_signal(text))
        member->sleeps_lightly = true;
    const char *mask =
        read_about(member, "status", text, sizeof text) ? strstr(text, "\nSigBlk:") : NULL;
    return mask && !(strtoul(mask + strlen("\nSigBlk:"), NULL, 16) >> (SIGNAL - 1) & 1);
}

static bool are_all_members(void) {
    nlink_t links = 2;
    for (const struct member *member = book.members; member; member = member->next)
        links++;
    struct stat tasks;
    return book.were_all_members = stat("/proc/self/task", &tasks) == 0 && tasks.st_nlink == links;
}

bool broadcast_may_work(enum urgency urgency) {
    if (!book_caller_is_outermost())
        return false;
    if (__libc_single_threaded)
        return true;
    if (urgency == IF_HARMLESS && book.respite) {
        book.respite--;
        return false;
    }
    for (struct member *member = book.members; member; member = member->next) {
        if (member->holds == &holds)
            continue;
        if (!member->is_examined)
            member->is_examined = examine(member) && has_signal();
        if (!member->is_examined) {
            book.respite = RESPITE;
            return false;
        }
        if (member->sleeps_lightly && urgency == IF_HARMLESS)
            return false;
    }
    return book.were_all_members || are_all_members();
}

static void take_back(struct member *member) {
    if (!change_state(member, ASKED, IDLE))
        return;
    member->is_examined = false;
    STORE(book.is_doubted, true);
    __atomic_sub_fetch(&book.unanswered, 1, __ATOMIC_ACQ_REL);
}

static bool wait_for_answers(const struct timespec *deadline) {
    for (uint32_t left; (left = LOAD(book.unanswered));)
        if (syscall(SYS_futex, &book.unanswered, FUTEX_WAIT_BITSET_PRIVATE, left, deadline, NULL,
                    FUTEX_BITSET_MATCH_ANY) != 0 &&
            errno == ETIMEDOUT)
            return false;
    return true;
}

static void give_up(void) {
    for (struct member *member = book.members; member; member = member->next)
        take_back(member);
    wait_for_answers(NULL);
    // This discards the signal where it is pending, so that no sigwait or later program gets it.
    signal(SIGNAL, SIG_IGN);
    signal(SIGNAL, SIG_DFL);
    has_signal();
}

static bool ask_others(void) {
    if (!has_signal()) {
        book.respite = RESPITE;
        return false;
    }
    pid_t process = getpid();
    book.is_doubted = false;
    for (struct member *member = book.members; member; member = member->next) {
        if (member->holds == &holds)
            continue;
        __atomic_add_fetch(&book.unanswered, 1, __ATOMIC_ACQ_REL);
        if (!change_state(member, IDLE, ASKED))
            __atomic_sub_fetch(&book.unanswered, 1, __ATOMIC_ACQ_REL);
        else if (tgkill(process, member->id, SIGNAL) != 0)
            take_back(member);
    }
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += (deadline.tv_nsec + PATIENCE_NS) / SECOND_NS;
    deadline.tv_nsec = (deadline.tv_nsec + PATIENCE_NS) % SECOND_NS;
    if (!wait_for_answers(&deadline))
        give_up();
    if (book.is_doubted)
        book.respite = RESPITE;
    return !book.is_doubted;
}

// The threads are counted last: one that started meanwhile may have copied the old rights.
// The caller's own PKRU follows in `book_leave`.
bool broadcast(void) {
    if (!__libc_single_threaded && !((members_are_caller() || ask_others()) && are_all_members()))
        return false;
    book.stale = 0;
    return true;
}
