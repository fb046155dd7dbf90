// The entry point of the tracer of workloads: connects DynamoRIO's events to the other files, under
// one lock.
#include "../instrument.h"
#include "../special.h"
#include "../words.h"
#include "facts.h"
#include "files.h"
#include "marks.h"
#include "process.h"
#include "replay.h"
#include "rules.h"
#include "survive.h"
#include "transfers.h"
#include "values.h"

#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/ucontext.h>

// As far as the tags of the saved vector registers reach, from the start of a signal's frame.
enum { SIGNAL_FRAME = 3072 };

struct task *tasks;
struct notes *notes;

static void *lock;
// The child of a `vfork` has another, and shares this memory.
static process_id_t process;

// Takes the lock, and brings the tags up to date with what this thread has run.
static struct task *begin(void *context) {
    struct task *task = context ? dr_get_tls_field(context) : NULL;
    dr_mutex_lock(lock);
    if (task)
        replay_records(task);
    return task;
}

static void end(void) {
    dr_mutex_unlock(lock);
}

static void flush(void) {
    holders_flush();
    facts_flush();
}

void on_buffer_full(void) {
    begin(dr_get_current_drcontext());
    end();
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
    end();
}

void on_watched_return(uintptr_t slot, uint64_t result) {
    rules_return(begin(dr_get_current_drcontext()), slot, result);
    end();
}

void on_scattered_access(struct instruction *at) {
    void *context = dr_get_current_drcontext();
    dr_mcontext_t state = {.size = sizeof state, .flags = DR_MC_ALL};
    dr_get_mcontext(context, &state);
    instr_t *instr = instr_create(context);
    decode(context, (byte *)(at->offset + config.images[at->image].bias), instr);
    special_scattered(&begin(context)->thread, at, instr, &state);
    end();
    instr_destroy(context, instr);
}

static dr_emit_flags_t on_block(void *context, void *tag, instrlist_t *code, bool for_trace,
                                bool translating) {
    (void)tag, (void)for_trace, (void)translating;
    dr_mutex_lock(lock);
    instrument_block(context, code);
    end();
    return DR_EMIT_STORE_TRANSLATIONS;
}

static void on_thread_start(void *context) {
    dr_mutex_lock(lock);
    struct task *task = tasks;
    while (task && task->is_running)
        task = task->next;
    if (!task) {
        task = store_reserve(sizeof *task);
        task->thread.records = store_reserve(BUFFER_WORDS * sizeof *task->thread.records);
        task->stack = store_reserve((MOST_FRAMES + 1) * sizeof *task->stack);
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
    end();
    dr_set_tls_field(context, task);
}

static void on_thread_exit(void *context) {
    struct task *task = begin(context);
    process_end_thread(task);
    task->is_running = false;
    dr_set_tls_field(context, NULL);
    flush();
    end();
}

static void finish(void) {
    if (dr_get_process_id() == process)
        marks_finish();
    stack_send_costs();
    flush();
}

static bool wants_system_call(void *context, int number) {
    (void)context, (void)number;
    return true;
}

static bool before_system_call(void *context, int number) {
    struct task *task = begin(context);
    for (int i = 0; i < 6; i++)
        task->thread.system_call[i] = dr_syscall_get_param(context, i);
    transfers_before(task, number);
    if (number == SYS_execve || number == SYS_execveat)
        finish();
    flush();
    bool is_made = survive_before(task, context, number);
    end();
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
    end();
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

static dr_signal_action_t on_signal(void *context, dr_siginfo_t *info) {
    bool is_fault =
        info->sig == SIGSEGV || info->sig == SIGBUS || info->sig == SIGILL || info->sig == SIGFPE;
    if (is_fault && info->fault_fragment_info.cache_start_pc) {
        uintptr_t address = (uintptr_t)info->mcontext->pc;
        dr_mutex_lock(lock);
        replay_until_fault(dr_get_tls_field(context),
                           address - config.images[config_image_at(address)].bias);
        flush();
        end();
    }
    return DR_SIGNAL_DELIVER;
}

static void on_kernel_transfer(void *context, const dr_kernel_xfer_info_t *transfer) {
    struct task *task = begin(context);
    if (task->code && transfer->type == DR_XFER_SIGNAL_DELIVERY) {
        special_signal_frame(&task->thread, transfer->target_xsp + 8, true);
        memset(task->thread.registers, 0, sizeof task->thread.registers);
        task->leading = NULL;
        stack_push(task, NULL, false, transfer->target_xsp, 0);
    } else if (task->code && transfer->type == DR_XFER_SIGNAL_RETURN) {
        uintptr_t saved = transfer->source_mcontext->xsp;
        special_signal_frame(&task->thread, saved, false);
        tags_fill(saved, saved + SIGNAL_FRAME, 0);
        if (task->top > task->stack && !task->top->call)
            stack_pop(task);
    }
    end();
}

static void on_load(void *context, const module_data_t *module, bool loaded) {
    (void)loaded;
    process_image_loaded(begin(context), module);
    end();
}

static void on_unload(void *context, const module_data_t *module) {
    begin(context);
    process_image_unloaded(module);
    end();
}

DR_EXPORT void dr_client_main(client_id_t id, int argc, const char *argv[]) {
    (void)id;
    if (argc != 2)
        fail("expected the path of harden's socket");
    lock = dr_mutex_create();
    process = dr_get_process_id();
    notes = store_reserve(MOST_INSTRUCTIONS * sizeof *notes);
    facts_start(argv[1]);
    files_start();
    survive_start();
    layout_start();
    values_start();
    instrument_start();
    dr_register_bb_event(on_block);
    dr_register_thread_init_event(on_thread_start);
    dr_register_thread_exit_event(on_thread_exit);
    dr_register_filter_syscall_event(wants_system_call);
    dr_register_pre_syscall_event(before_system_call);
    dr_register_post_syscall_event(after_system_call);
    dr_register_fork_init_event(on_fork);
    dr_register_signal_event(on_signal);
    dr_register_kernel_xfer_event(on_kernel_transfer);
    dr_register_module_load_event(on_load);
    dr_register_module_unload_event(on_unload);
    dr_register_exit_event(finish);
}
