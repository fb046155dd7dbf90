#include "hardened.h"

#include "../workload/settings.h"

#include <asm/prctl.h>
#include <sys/syscall.h>

enum { PAGE = 4096 };

static struct map keyed_pages;
// That of the thread which set one last, for new threads to inherit.
static uint64_t gs_base;

// Where DynamoRIO's code reads the base that it adds to the program's gs-relative addresses.
static uint64_t *thread_gs_base(void *context) {
    instrlist_t *code = instrlist_create(context);
    dr_insert_get_seg_base(context, code, NULL, DR_SEG_GS, DR_REG_RAX);
    opnd_t slot = instr_get_src(instrlist_first(code), 0);
    instrlist_clear_and_destroy(context, code);
    return (uint64_t *)((char *)dr_get_dr_segment_base(opnd_get_segment(slot)) +
                        opnd_get_disp(slot));
}

void hardened_start_thread(void *context) {
    *thread_gs_base(context) = gs_base;
}

bool hardened_asks_for_tracer(const struct task *task, void *context, int number) {
    const uint64_t *argument = task->thread.system_call;
    bool asks = number == SYS_pkey_mprotect && !argument[0] && !argument[1];
    if (asks)
        dr_syscall_set_result(context, 1);
    return asks;
}

bool hardened_before_call(const struct task *task, void *context, int number) {
    const uint64_t *argument = task->thread.system_call;
    // Every page stays open, since a key's fault would need PKRU in the signal's frame and a single
    // step. No write is lost by that.
    if (number == SYS_pkey_mprotect) {
        for (uint64_t done = 0; argument[2] && (int)argument[3] > 0 && done < argument[1];
             done += PAGE)
            map_at(&keyed_pages, (argument[0] + done) / PAGE + 1);
        dr_syscall_set_sysnum(context, SYS_mprotect);
    }
    if (number != SYS_arch_prctl || (int)argument[0] != ARCH_SET_GS)
        return true;
    *thread_gs_base(context) = gs_base = argument[1];
    dr_syscall_set_result(context, 0);
    return false;
}

static bool is_keyed(uintptr_t address) {
    return map_has(&keyed_pages, address / PAGE + 1);
}

enum share hardened_share_at(uintptr_t address) {
    if (!is_keyed(address))
        return SHARE_ORDINARY;
    return settings.is_masked && is_keyed(address - MASK_DISTANCE) ? SHARE_MASK : SHARE_KEYED;
}
