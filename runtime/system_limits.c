// The runtime's reservations count against RLIMIT_AS, and dwarf any limit that a program sets
// later. So the kernel is given the limit plus their size, and the program is told its own figure.
#include "heap.h"
#include "system_entries.h"

#include <errno.h>
#include <stdarg.h>
#include <sys/resource.h>
#include <unistd.h>

// The last change. It no longer applies once the kernel has another value.
static struct rlimit asked, given;

static struct rlimit in_kernel(void) {
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    KERNEL(prlimit64, 0, RLIMIT_AS, NULL, &limit);
    return limit;
}

static struct rlimit as_asked(struct rlimit limit) {
    return (struct rlimit){limit.rlim_cur == given.rlim_cur ? asked.rlim_cur : limit.rlim_cur,
                           limit.rlim_max == given.rlim_max ? asked.rlim_max : limit.rlim_max};
}

static rlim_t widened(rlim_t limit, rlim_t most) {
    rlim_t reserved = sealed.stacks_size + (DOMAINS + 1) * sealed.heap_size;
    reserved += (IS_MASKED ? planes_size : 0) + sealed.sandbox_space;
#ifdef KEYED
    // The shadow, and every alias of a heap as large as the limit.
    reserved += limit < (rlim_t)1 << 40 ? ((rlim_t)5 << 30) + 2 * KEYS * (limit + (32 << 20)) : 0;
#endif
    return most < reserved || limit > most - reserved ? most : limit + reserved;
}

static struct rlimit as_given(struct rlimit wanted) {
    if (wanted.rlim_cur > wanted.rlim_max)
        return wanted;
    // Only a request to raise the hard limit may need the right to.
    struct rlimit now = in_kernel();
    bool raises = wanted.rlim_max > as_asked(now).rlim_max;
    rlim_t hard = widened(wanted.rlim_max, raises ? RLIM_INFINITY : now.rlim_max);
    return (struct rlimit){widened(wanted.rlim_cur, hard), hard};
}

static int exchange(long number, pid_t process, int resource, const struct rlimit *wanted,
                    struct rlimit *old) {
    bool is_ours = resource == RLIMIT_AS && (!process || process == getpid());
    // The two arguments may be the same object.
    struct rlimit theirs = is_ours && wanted ? *wanted : (struct rlimit){0};
    struct rlimit ours = is_ours && wanted ? as_given(theirs) : theirs;
    const struct rlimit *passed = is_ours && wanted ? &ours : wanted;
    long result =
        number == SYS_prlimit64
            ? program_call(number, (long)process, (long)resource, passed, old)
            : program_call(number, (long)resource, number == SYS_setrlimit ? passed : old);
    if (result == 0 && is_ours && old)
        *old = as_asked(*old);
    if (result == 0 && is_ours && wanted) {
        asked = theirs;
        given = ours;
    }
    return (int)result;
}

long limits_call(long number, long first, long second, long third, long fourth) {
    if ((int)number == SYS_prlimit64)
        return exchange(SYS_prlimit64, (pid_t)first, (int)second, (void *)third, (void *)fourth);
    if ((int)number == SYS_setrlimit)
        return exchange(SYS_setrlimit, 0, (int)first, (void *)second, NULL);
    return exchange(SYS_getrlimit, 0, (int)first, NULL, (void *)second);
}

#define LIMIT_FUNCTIONS(size)                                                                      \
    EXPORT int getrlimit##size(__rlimit_resource_t resource, struct rlimit##size *old) {           \
        return exchange(SYS_prlimit64, 0, resource, NULL, (void *)old);                            \
    }                                                                                              \
    EXPORT int setrlimit##size(__rlimit_resource_t resource, const struct rlimit##size *wanted) {  \
        return exchange(SYS_prlimit64, 0, resource, (const void *)wanted, NULL);                   \
    }                                                                                              \
    EXPORT int prlimit##size(pid_t process, __rlimit_resource_t resource,                          \
                             const struct rlimit##size *wanted, struct rlimit##size *old) {        \
        return exchange(SYS_prlimit64, process, resource, (const void *)wanted, (void *)old);      \
    }

LIMIT_FUNCTIONS()
LIMIT_FUNCTIONS(64)

// The next program has no reservations, and must get the limit that was meant for it.
static struct rlimit before_exec(void) {
    if (!given.rlim_max)
        return given;
    struct rlimit now = in_kernel();
    struct rlimit meant = as_asked(now);
    KERNEL(prlimit64, 0, RLIMIT_AS, &meant, NULL);
    return now;
}

static int after_failed_exec(struct rlimit before) {
    int error = errno;
    if (before.rlim_max)
        KERNEL(prlimit64, 0, RLIMIT_AS, &before, NULL);
    errno = error;
    return -1;
}

// NOLINTBEGIN(bugprone-macro-parentheses): the lists come with their own.
#define EXEC(name, parameters, arguments)                                                          \
    EXPORT int name parameters {                                                                   \
        struct rlimit before = before_exec();                                                      \
        NEXT(name) arguments;                                                                      \
        return after_failed_exec(before);                                                          \
    }
// NOLINTEND(bugprone-macro-parentheses)

typedef char *const strings[];
EXEC(execv, (const char *path, strings words), (path, words))
EXEC(execvp, (const char *name, strings words), (name, words))
EXEC(execve, (const char *path, strings words, strings variables), (path, words, variables))
EXEC(execvpe, (const char *name, strings words, strings variables), (name, words, variables))
EXEC(fexecve, (int file, strings words, strings variables), (file, words, variables))
EXEC(execveat, (int folder, const char *path, strings words, strings variables, int flags),
     (folder, path, words, variables, flags))

// NOLINTBEGIN(clang-analyzer-valist.Uninitialized): the callers start the list.
static int exec_list(int (*function)(const char *, strings, strings), bool lists_variables,
                     const char *path, const char *first, va_list rest) {
    va_list counted;
    va_copy(counted, rest);
    size_t count = 1;
    for (const char *word = first; word; word = va_arg(counted, const char *))
        count++;
    va_end(counted);
    char *words[count];
    for (size_t i = 0; i < count; i++)
        words[i] = i ? va_arg(rest, char *) : (char *)first;
    return function(path, words, lists_variables ? va_arg(rest, char **) : environ);
}
// NOLINTEND(clang-analyzer-valist.Uninitialized)

#define EXEC_LIST(name, function, lists_variables)                                                 \
    EXPORT int name(const char *path, const char *first, ...) {                                    \
        va_list rest;                                                                              \
        va_start(rest, first);                                                                     \
        int result = exec_list(function, lists_variables, path, first, rest);                      \
        va_end(rest);                                                                              \
        return result;                                                                             \
    }

EXEC_LIST(execl, execve, false)
EXEC_LIST(execle, execve, true)
EXEC_LIST(execlp, execvpe, false)
