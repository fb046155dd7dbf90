// Built with: cc @compile_flags.txt cases.c memory.c pages.c code.c frames.c probe.o libtoy.so
// The ways of `ways.h`, and what must go on working under `--lockdown`.
#include "ways.h"

#include <unistd.h>

static void *use_heap(void *unused) {
    toy_free(toy_expand(key, 4 << 20));
    fact("signature", (long)(toy_sign(key, 3) >> 1));
    return unused;
}

// Stacks and large objects are given back, and then used again.
static void work(void) {
    for (int round = 0; round < 3; round++)
        run_in_thread(use_heap);
    load_clean_code();
}

// Replaces itself as often as AGAIN has characters, and then runs the case in THEN.
static void again(void) {
    const char *left = getenv("AGAIN");
    REQUIRE(left && setenv("AGAIN", *left ? left + 1 : left, 1) == 0);
    execl("/proc/self/exe", "cases", *left ? "again" : getenv("THEN"), NULL);
    REQUIRE(false);
}

static void shell(void) {
    fflush(stdout);
    fact("status", system(getenv("COMMAND"))); // NOLINT(cert-env33-c)
}

const struct test_case cases[] = {
    {"proc-mem", proc_mem},
    {"proc-mem-of-thread", proc_mem_of_thread},
    {"proc-mem-as-user", proc_mem_as_user},
    {"command-line", command_line},
    {"vm-read", vm_read},
    {"vm-write", vm_write},
    {"ptrace", trace},
    {"io-uring", ring},
    {"userfaultfd", fault_handler},
    {"perf", sampling},
    {"retag", retag},
    {"32-bit-entry", retag_by_32_bit_entry},
    {"free-key", free_key},
    {"execute-only", execute_only},
    {"map-over", map_over},
    {"unmap", unmap},
    {"move-over", move_over},
    {"attach-over", attach_over},
    {"leave-out-of-child", leave_out_of_child},
    {"make-executable", make_executable},
    {"writable-code", map_writable_code},
    {"shared-code", map_shared_code},
    {"imply-execute", imply_execute},
    {"map-file", map_file},
    {"map-across-edge", map_across_edge},
    {"dlopen", load_library},
    {"edit-frame", edit_frame},
    {"drop-frame-state", drop_frame_state},
    {"damage-frame-state", damage_frame_state},
    {"work", work},
    {"again", again},
    {"shell", shell},
    {0},
};
