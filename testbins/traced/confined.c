// Does what servers do, by the steps in its arguments, and then reads the file `key` in `keep`.
// Build: cc confined.c. A trace must see that after every step.
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIZE = 32, NOBODY = 65534 };

static void must(int holds) {
    if (!holds) {
        perror("confined");
        exit(1);
    }
}

__attribute__((noipa)) static void keep(void) {
    int file = open("key", O_RDONLY);
    must(read(file, malloc(SIZE), SIZE) == SIZE);
}

static void forbid_every_call(void) {
    struct sock_filter kill = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS);
    must(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    must(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){1, &kill}));
}

static void limit(void) {
    must(!setrlimit(RLIMIT_AS, &(struct rlimit){100 << 20, 100 << 20}));
    must(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){0, 0}));
}

static void leave_to_child(void) {
    int status;
    if (fork() && wait(&status))
        exit(status != 0);
}

static void serve(void) {
    keep();
    FILE *file = fopen("starting", "w");
    fprintf(file, "%d", getpid());
    fclose(file);
    rename("starting", "pid");
    pause();
}

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        const char *step = argv[i];
        if (!strcmp(step, "fork"))
            leave_to_child();
        else if (!strcmp(step, "daemon"))
            must(!daemon(1, 0));
        else if (!strcmp(step, "close"))
            closefrom(3);
        else if (!strcmp(step, "chroot"))
            must(!chroot("jail") && !chdir("/"));
        else if (!strcmp(step, "nobody"))
            must(!setgid(NOBODY) && !setuid(NOBODY));
        else if (!strcmp(step, "limit"))
            limit();
        else if (!strcmp(step, "seccomp"))
            forbid_every_call();
        else if (!strcmp(step, "system"))
            must(!system("! grep -q dynamorio /proc/self/maps")); // NOLINT(cert-env33-c)
        else if (!strcmp(step, "serve"))
            serve();
        else if (!strcmp(step, "exec"))
            must(!execve(argv[0], (argv[i] = argv[0], argv + i), (char *[]){NULL}));
        else
            must(!execv("/proc/self/exe", argv + i));
    }
    keep();
    _exit(0);
}
