#include "survive.h"

#include "../system.h"
#include "files.h"
#include "settings.h"

#include <fcntl.h>
#include <linux/prctl.h>
#include <linux/seccomp.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

// Exported, but in no header.
void dynamorio_set_envp(char **variables);

enum { MOST_DESCRIPTORS = 1 << 20 };

static uint64_t descriptor_limit;

void survive_start(void) {
    struct rlimit limit = {0, MOST_DESCRIPTORS};
    SYSTEM_CALL(prlimit64, 0, RLIMIT_NOFILE, NULL, &limit);
    descriptor_limit = limit.rlim_max < MOST_DESCRIPTORS ? limit.rlim_max : MOST_DESCRIPTORS;
}

// DynamoRIO reads the list again at each fork and exec, and ld.so moves it if run as a program.
void survive_keep_environment(const char *const *variables) {
    size_t count = 0;
    while (variables[count])
        count++;
    char **copy = store_take((count + 1) * sizeof *copy);
    memcpy(copy, variables, count * sizeof *copy);
    dynamorio_set_envp(copy);
}

// The tracer needs much address space, and more time than the program would.
static bool would_end_tracer(uint64_t resource) {
    return resource == RLIMIT_AS || resource == RLIMIT_DATA || resource == RLIMIT_CPU;
}

// It also makes system calls that no filter of the program's expects.
static bool is_faked(int number, const uint64_t *argument) {
    switch (number) {
    case SYS_seccomp:
        return argument[0] == SECCOMP_SET_MODE_STRICT ||
               (argument[0] == SECCOMP_SET_MODE_FILTER && argument[2]);
    case SYS_prctl:
        // A filter that is not there asks whether filters are known, and must fail as usual.
        return (int)argument[0] == PR_SET_SECCOMP &&
               (argument[1] == SECCOMP_MODE_STRICT || argument[2]);
    case SYS_setrlimit:
        return would_end_tracer(argument[0]);
    case SYS_prlimit64:
        return !argument[0] && would_end_tracer(argument[1]) && argument[2];
    default:
        return false;
    }
}

static bool is_exec(int number) {
    return number == SYS_execve || number == SYS_execveat;
}

bool survive_before(struct task *task, void *context, int number) {
    const uint64_t *argument = task->thread.system_call;
    if (is_faked(number, argument)) {
        if (number == SYS_prlimit64 && argument[3])
            SYSTEM_CALL(prlimit64, 0, argument[1], NULL, argument[3]);
        dr_syscall_set_result(context, 0);
        return false;
    }
    // DynamoRIO goes through the whole range, and never ends if that is the usual endless one.
    if (number == SYS_close_range && (uint32_t)argument[1] > descriptor_limit &&
        (uint32_t)argument[0] <= descriptor_limit)
        dr_syscall_set_param(context, 1, descriptor_limit);
    // Other programs run untraced.
    int path = number == SYS_execveat;
    if (is_exec(number) &&
        files_is_program(path ? (int)argument[0] : AT_FDCWD, (const char *)argument[path]) &&
        SYSTEM_CALL(access, settings.launcher, X_OK) == 0)
        dr_syscall_set_param(context, path, (reg_t)settings.launcher);
    return true;
}

void survive_after(const struct task *task, void *context, int number) {
    if (!is_exec(number) && number != SYS_close_range)
        return;
    dr_mcontext_t state = {.size = sizeof state, .flags = DR_MC_INTEGER | DR_MC_CONTROL};
    dr_get_mcontext(context, &state);
    state.rdi = task->thread.system_call[0];
    state.rsi = task->thread.system_call[1];
    dr_set_mcontext(context, &state);
}
