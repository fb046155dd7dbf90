// What the tests of the C library share.
#pragma once

#include <errno.h>
#include <harden.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { NONE = PROT_NONE, R = PROT_READ, RW = PROT_READ | PROT_WRITE, PAGE = 4096 };

#define EXPECT(actual, wanted) expect((long)(actual), (long)(wanted), #actual, __LINE__)
#define OK(call) EXPECT(call, 0)

static inline void expect(long actual, long wanted, const char *text, int line) {
    if (actual != wanted) {
        fprintf(stderr, "line %d: %s is %ld, and not %ld\n", line, text, actual, wanted);
        _exit(1);
    }
}

// The kernel obeys PKRU, and fails where the program would fault. This may change 8 bytes.
static inline int rights_to(void *address) {
    if (syscall(SYS_rt_sigprocmask, -1, address, NULL, 8) != 0 && errno == EFAULT)
        return NONE;
    return syscall(SYS_rt_sigpending, address, 8) == 0 ? RW : R;
}

static inline char *new_group(unsigned group) {
    void *page;
    OK(harden_group_map(group, PAGE, &page));
    return page;
}

static inline pthread_t spawn(void *(*function)(void *), void *argument) {
    pthread_t thread;
    OK(pthread_create(&thread, NULL, function, argument));
    return thread;
}

static inline long join(pthread_t thread) {
    void *result;
    OK(pthread_join(thread, &result));
    return (long)result;
}
