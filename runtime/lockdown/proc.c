// Closes /proc/self/mem, which a filter cannot tell from any other file.
#include "lockdown.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/landlock.h>
#include <linux/magic.h>
#include <sys/prctl.h>
#include <sys/single_threaded.h>
#include <sys/vfs.h>
#include <unistd.h>

enum {
    OPENING = LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_WRITE_FILE,
    // LANDLOCK_ACCESS_FS_REFER. Landlock forbids moves between folders unless a rule allows them.
    MOVING = 1 << 13,
};

// Whether it could open a file of root's, now or after taking back an id or a capability.
static bool is_privileged(void) {
    uid_t real;
    uid_t effective;
    uid_t saved;
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
    const uint32_t enough = 1 << CAP_DAC_OVERRIDE | 1 << CAP_DAC_READ_SEARCH | 1 << CAP_SETUID;
    return getresuid(&real, &effective, &saved) != 0 || !real || !effective || !saved ||
           KERNEL(capget, &header, sets) != 0 || sets[0].permitted & enough;
}

static bool can_open(const char *path) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file >= 0)
        close(file);
    return file >= 0;
}

// As after an `exec` by a process that was locked down. The kernel stacks only 16 rulesets. Unlike
// `mem`, this file is open to every user.
static bool is_closed_already(void) {
    return !can_open("/proc/self/stat") && errno == EACCES;
}

static void allow_unless_proc(long rules, int root, const struct dirent *entry) {
    int file = openat(root, entry->d_name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (file < 0)
        return;
    struct statfs system;
    struct landlock_path_beneath_attr rule = {OPENING | MOVING, file};
    bool is_proc = fstatfs(file, &system) == 0 && system.f_type == PROC_SUPER_MAGIC;
    if (!is_proc && KERNEL(landlock_add_rule, rules, LANDLOCK_RULE_PATH_BENEATH, &rule) != 0) {
        // Only a folder can have that right.
        rule.allowed_access = OPENING;
        if (KERNEL(landlock_add_rule, rules, LANDLOCK_RULE_PATH_BENEATH, &rule) != 0)
            cannot_lock_down("adding a Landlock rule");
    }
    close(file);
}

static bool is_dots(const char *name) {
    return name[0] == '.' && (!name[1] || (name[1] == '.' && !name[2]));
}

// Landlock can only allow, so everything beside /proc is. No rule inside /proc would last, since
// the kernel makes its inodes anew.
static void hide_proc(void) {
    if (!__libc_single_threaded)
        stop_starting("%s cannot be locked down: a library started a thread before the runtime; "
                      "run it without root's rights, or harden it without --lockdown",
                      program_invocation_short_name);
    const uint64_t handled = OPENING | MOVING;
    long rules = KERNEL(landlock_create_ruleset, &handled, sizeof handled);
    if (rules < 0)
        cannot_lock_down("Landlock, which a process with root's rights needs,");
    DIR *root = opendir("/");
    if (!root)
        cannot_lock_down("listing /");
    for (const struct dirent *entry; (entry = readdir(root));)
        if (entry->d_type != DT_LNK && !is_dots(entry->d_name))
            allow_unless_proc(rules, dirfd(root), entry);
    closedir(root);
    if (restrict_with(SYS_landlock_restrict_self, rules, 0, NULL) != 0)
        cannot_lock_down("enforcing Landlock rules");
    close((int)rules);
}

void proc_close(void) {
    // This gives the file to root, and keeps the user's other processes from tracing this one.
    if (KERNEL(prctl, PR_SET_DUMPABLE, 0) != 0)
        cannot_lock_down("PR_SET_DUMPABLE");
    // In a user namespace, root may go by another number.
    if (can_open("/proc/self/mem") || (is_privileged() && !is_closed_already()))
        hide_proc();
}
