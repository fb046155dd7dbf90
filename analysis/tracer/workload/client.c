// The entry point of the tracer of workloads: connects DynamoRIO's events to the other files, under
// one lock.
#include "../events.h"
#include "../instrument.h"
#include "../leaks/follow.h"
#include "../leaks/hardened.h"
#include "../leaks/history.h"
#include "../leaks/judge.h"
#include "../special.h"
#include "../words.h"
#include "facts.h"
#include "files.h"
#include "marks.h"
#include "process.h"
#include "rules.h"
#include "survive.h"
#include "transfers.h"
#include "values.h"

#include <string.h>
#include <sys/syscall.h>
#include <sys/ucontext.h>

// As far as the tags of the saved vector registers reach, from the start of a signal's frame.
enum { SIGNAL_FRAME = 3072 };

struct task *tasks;
struct notes *notes;

// The child of a `vfork` has another, and shares this memory.
static process_id_t process;

static struct task *begin(void *context) {
    return (struct task *)events_begin(context);
}

static void flush(void) {
    holders_flush();
    judge_flush();
    facts_flush();
}

void on_hooked_entry(struct instruction *entry) {
    void *context = dr_get_current_drcontext();
    dr_mcontext_t state;
    state.size = sizeof state;
    state.flags = DR_MC_INTEGER | DR_MC_CONTROL;
    dr_get_mcontext(context, &state);
    struct task *task = begin(context);
    if (task->code)
        rules_enter(task, entry, &state);
    events_unlock();
}

void on_watched_return(uintptr_t slot, uint64_t result) {
    rules_return(begin(dr_get_current_drcontext()), slot, result);
    events_unlock();
}

static void on_thread_start(void *context) {
    events_lock();
    struct task *task = tasks;
    while (task && task->is_running)
        task = task->next;
    if (!task) {
        task = store_reserve(sizeof *task);
        task->thread.records = store_reserve(BUFFER_WORDS * sizeof *task->thread.records);
        task->stack = store_reserve((MOST_FRAMES + 1) * sizeof *task->stack);
        task->derived_bytes = ~(TAG_COPY * EACH_BYTE);
        task->implicit_bytes = ~(DIRECT_TAGS * EACH_BYTE);
        task->next = tasks;
        tasks = task;
    }
    memset(task->thread.registers, 0, sizeof task->thread.registers);
    task->is_running = true;
    task->in_allocator = false;
    task->in_pool = NULL;
    task->leading = NULL;
    task->awaited_count = 0;
    task->thread.slots = instrument_thread_slots();
    *task->thread.slots =
        (struct slots){.next_record = task->thread.records, .blocks_left = BUFFERED_BLOCKS};
    if (settings.checks_leaks)
        follow_start_thread(task, context);
    events_unlock();
    dr_set_tls_field(context, task);
}

static void on_thread_exit(void *context) {
    struct task *task = begin(context);
    process_end_thread(task);
    task->is_running = false;
    dr_set_tls_field(context, NULL);
    flush();
    events_unlock();
}

static void finish(void) {
    if (dr_get_process_id() == process)
        marks_finish();
    stack_send_costs();
    flush();
}

static bool before_system_call(void *context, int number) {
    struct task *task = begin(context);
    for (int i = 0; i < 6; i++)
        task->thread.system_call[i] = dr_syscall_get_param(context, i);
    transfers_before(task, number);
    if (number == SYS_execve || number == SYS_execveat)
        finish();
    flush();
    bool is_made = survive_before(task, context, number) &&
                   !hardened_asks_for_tracer(task, context, number) &&
                   (!settings.checks_leaks || hardened_before_call(task, context, number));
    events_unlock();
    return is_made;
}

static void after_system_call(void *context, int number) {
    struct task *task = begin(context);
    static const unsigned clobbered[] = {GPR(RAX), GPR(RCX), GPR(R11)};
    for (size_t i = 0; i < sizeof clobbered / sizeof *clobbered; i++)
        *(word *)&task->thread.registers[clobbered[i]] = 0;
    if (task->code) {
        survive_after(task, context, number);
        transfers_after(task, number, (int64_t)dr_syscall_get_result(context));
    }
    events_unlock();
}

// The parent reports what ran before the fork, and keeps the other threads.
static void on_fork(void *context) {
    process = dr_get_process_id();
    stack_forget_costs();
    for (struct task *task = tasks; task; task = task->next) {
        if (task != dr_get_tls_field(context)) {
            task->code = NULL;
            task->is_running = false;
            process_forget_thread_locals(task);
        }
    }
}

static void on_kernel_transfer(void *context, const dr_kernel_xfer_info_t *transfer) {
    struct task *task = begin(context);
    if (task->code && transfer->type == DR_XFER_SIGNAL_DELIVERY) {
        special_signal_frame(&task->thread, transfer->target_xsp + 8, true);
        memset(task->thread.registers, 0, sizeof task->thread.registers);
        task->leading = NULL;
        task->thread.steered_blocks_left = 0;
        if (!settings.checks_leaks)
            stack_push(task, NULL, false, transfer->target_xsp, 0);
    } else if (task->code && transfer->type == DR_XFER_SIGNAL_RETURN) {
        uintptr_t saved = transfer->source_mcontext->xsp;
        special_signal_frame(&task->thread, saved, false);
        tags_fill(saved, saved + SIGNAL_FRAME, 0);
        if (task->top > task->stack && !task->top->call)
            stack_pop(task);
    }
    events_unlock();
}

static void on_load(void *context, const module_data_t *module, bool loaded) {
    (void)loaded;
    process_image_loaded(begin(context), module);
    events_unlock();
}

static void on_unload(void *context, const module_data_t *module) {
    begin(context);
    process_image_unloaded(module);
    events_unlock();
}

DR_EXPORT void dr_client_main(client_id_t id, int argc, const char *argv[]) {
    (void)id;
    if (argc != 2)
        fail("expected the path of harden's socket");
    process = dr_get_process_id();
    notes = store_reserve(MOST_INSTRUCTIONS * sizeof *notes);
    facts_start(argv[1]);
    files_start();
    survive_start();
    layout_start();
    values_start();
    if (settings.checks_leaks)
        history_start();
    events_start();
    dr_register_thread_init_event(on_thread_start);
    dr_register_thread_exit_event(on_thread_exit);
    dr_register_pre_syscall_event(before_system_call);
    dr_register_post_syscall_event(after_system_call);
    dr_register_fork_init_event(on_fork);
    dr_register_kernel_xfer_event(on_kernel_transfer);
    dr_register_module_load_event(on_load);
    dr_register_module_unload_event(on_unload);
    dr_register_exit_event(finish);
}
