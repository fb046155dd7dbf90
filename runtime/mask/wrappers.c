// Makes a wrapper of each line of `shapes.h`. With no alias, it goes straight on to the C library.
#include "../permissions.h"
#include "../signals.h"
#include "../system_entries.h"
#include "loans.h"
#include "shapes.h"

#include <dlfcn.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/sysinfo.h>
#include <sys/time.h>
#include <sys/times.h>
#include <sys/utsname.h>

// clang-format off
#define NO {UNUSED, ONE, 0, 0}
#define BYTES(use, size) {use, ONE, 0, size}
#define IN(type) BYTES(READ, sizeof(type))
#define OUT(type) BYTES(WRITTEN, sizeof(type))
#define BOTH(type) BYTES(CHANGED, sizeof(type))
#define KEEP(type) BYTES(KEPT, sizeof(type))
#define TAKE(type) BYTES(TAKEN, sizeof(type))
#define BY(use, argument) {use, BY_SIZE, argument, 1}
#define ARRAY(use, argument, type) {use, BY_INT, argument, sizeof(type)}
#define ITEMS(use, argument) {use, BY_PRODUCT, argument, 1}
#define BY_LENGTH_AT(argument) {CHANGED, BY_POINTER, argument, 1}
#define DESCRIPTORS {CHANGED, BY_BITS, 0, sizeof(long)}
#define CONTROL(extent, argument) {CHANGED, extent, argument, 1}
#define TEXT {READ, STRING, 0, 1}
#define TEMPLATE {CHANGED, STRING, 0, 1}
#define WORDS {READ, STRINGS, 0, 1}
#define PARTS(use) {use, IO_VECTOR, 2, 1}
#define MESSAGE(use) {use, IO_MESSAGE, 0, 1}
#define MESSAGES(use) {use, IO_MESSAGES, 2, 1}
#define PAGES(advice) {PAGED, ONE, advice, 1}
// clang-format on

struct wrapped {
    any_function *next; // Found at start-up, or before that by a constructor's first call.
    const char *name;
    any_function *wrapper;
    bool is_exported;
    struct shape shapes[MOST_ARGUMENTS];
};

static any_function *next_of(struct wrapped *wrapped) {
    if (!wrapped->next && permissions_may_serve() && !strcmp(wrapped->name, "mprotect"))
        wrapped->next = (void *)follow_mprotect;
    if (!wrapped->next)
        wrapped->next = dlsym(wrapped->is_exported ? RTLD_NEXT : RTLD_DEFAULT, wrapped->name)
                            ?: dlvsym(RTLD_NEXT, wrapped->name, OLDEST_VERSION);
    return wrapped->next;
}

static __attribute__((noinline)) long call_slowly(long a, long b, long c, long d, long e, long f,
                                                  struct wrapped *wrapped) {
    return loans_call(next_of(wrapped), wrapped->shapes, (long[]){a, b, c, d, e, f});
}

// This comes down to a test of the pointers' signs.
static inline __attribute__((always_inline)) bool may_be_masked(const struct shape *shapes,
                                                                const long *arguments) {
    long signs = 0;
#pragma GCC unroll 6
    for (size_t i = 0; i < MOST_ARGUMENTS; i++)
        signs |= shapes[i].extent >= STRINGS ? -1 : shapes[i].use ? arguments[i] : 0;
    return signs < 0;
}

#define DEFINE(name, is_exported, ...)                                                             \
    static any_function wrap_##name;                                                               \
    static struct wrapped wrapped_##name = {NULL, #name, wrap_##name, is_exported, {__VA_ARGS__}}; \
    static long wrap_##name(long a, long b, long c, long d, long e, long f) {                      \
        static const struct shape shapes[MOST_ARGUMENTS] = {__VA_ARGS__};                          \
        if (wrapped_##name.next && !may_be_masked(shapes, (long[]){a, b, c, d, e, f}))             \
            return wrapped_##name.next(a, b, c, d, e, f);                                          \
        return call_slowly(a, b, c, d, e, f, &wrapped_##name);                                     \
    }
#define EXPORT_AS(name, function)                                                                  \
    EXPORT __typeof__(function) exported_##name __asm__(#name) __attribute__((alias(#function)));
#define DEFINE_EXPORTED(name, ...) DEFINE(name, true, __VA_ARGS__) EXPORT_AS(name, wrap_##name)
#define DEFINE_UNEXPORTED(name, ...) DEFINE(name, false, __VA_ARGS__)

EXPORTED(DEFINE_EXPORTED)
UNEXPORTED(DEFINE_UNEXPORTED)
BEHIND_RUNTIME(DEFINE_UNEXPORTED)
EXPORT_AS(harden_mprotect, wrap_mprotect)

// The word shares its mask with its neighbour, so it cannot stay plain as a lock does.
#define DEFINE_ONCE(name)                                                                          \
    static any_function wrap_##name;                                                               \
    static struct wrapped wrapped_##name = {NULL, #name, wrap_##name, true, {NO}};                 \
    static long wrap_##name(long control, long start, long c, long d, long e, long f) {            \
        return control < 0 ? mask_once((int *)control, (void (*)(void))start)                      \
                           : next_of(&wrapped_##name)(control, start, c, d, e, f);                 \
    }                                                                                              \
    EXPORT_AS(name, wrap_##name)

DEFINE_ONCE(pthread_once)
DEFINE_ONCE(call_once)

// The system calls that `syscall` sends here. They have the shapes of the functions.
static const struct {
    long number;
    const struct wrapped *like;
} system_calls[] = {{SYS_getrandom, &wrapped_getrandom},
                    {SYS_read, &wrapped_read},
                    {SYS_write, &wrapped_write},
                    {SYS_clock_gettime, &wrapped_clock_gettime},
                    {SYS_getdents64, &wrapped_getdents64},
                    {SYS_statx, &wrapped_statx},
                    {SYS_openat, &wrapped_openat},
                    {SYS_renameat2, &wrapped_renameat2},
                    {SYS_memfd_create, &wrapped_memfd_create},
                    {SYS_sched_getaffinity, &wrapped_sched_getaffinity},
                    {SYS_mlock2, &wrapped_mlock2}};

// None of the listed calls has a sixth argument.
long mask_system_call(long number, long a, long b, long c, long d, long e, long f) {
    if ((a | b | c | d | e) >= 0)
        return program_call(number, a, b, c, d, e, f);
    if ((int)number == SYS_futex)
        return mask_futex((uint32_t *)a, (int)b, c, (void *)d, (void *)e, f);
    struct shape shapes[MOST_ARGUMENTS] = {0};
    for (size_t i = 0; i < sizeof system_calls / sizeof *system_calls; i++)
        for (size_t j = 1; j < MOST_ARGUMENTS && system_calls[i].number == (int)number; j++) {
            shapes[j] = system_calls[i].like->shapes[j - 1];
            shapes[j].argument += shapes[j].extent != ONE;
        }
    if (!may_be_masked(shapes, (long[]){0, a, b, c, d, e}))
        return program_call(number, a, b, c, d, e, f);
    return loans_call((void *)program_call, shapes, (long[]){number, a, b, c, d, e});
}

#define ADDRESS(name, ...) &wrapped_##name,
#define STEP_IN(name, ...)                                                                         \
    wrapped_##name.next = next_find(NEXT_##name);                                                  \
    next_functions[NEXT_##name] = wrap_##name;

// When the runtime is loaded late, the C library's names come first.
void wrappers_each(void (*add)(void *target, void *stand_in, bool is_masked)) {
    static struct wrapped *const all[] = {EXPORTED(ADDRESS) UNEXPORTED(ADDRESS)
                                              ADDRESS(pthread_once) ADDRESS(call_once)};
    for (size_t i = 0; i < sizeof all / sizeof(void *); i++)
        if (next_of(all[i]))
            add(all[i]->next, all[i]->wrapper, false);
    BEHIND_RUNTIME(STEP_IN)
}
