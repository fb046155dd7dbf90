// The taint tracer's entry point: connects DynamoRIO's events to the other files, under one lock.
#include "hooks.h"
#include "instrument.h"
#include "kernel.h"
#include "objects.h"
#include "output.h"
#include "propagate.h"
#include "special.h"

#include <signal.h>
#include <string.h>
#include <sys/syscall.h>

static void *lock;
static struct thread *spare_threads;

// Takes the lock, and brings the tags up to date with what this thread has run.
static struct thread *begin(void *context) {
    struct thread *thread = dr_get_tls_field(context);
    dr_mutex_lock(lock);
    propagate_records(thread);
    return thread;
}

static void end(void) {
    dr_mutex_unlock(lock);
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
    hooks_enter(begin(context), entry, &state);
    end();
}

void on_watched_return(uintptr_t slot, uint64_t result) {
    struct thread *thread = begin(dr_get_current_drcontext());
    // The return has been replayed, but an allocation belongs to the call that it ends.
    unsigned returned = thread->frames[thread->depth].slot == slot;
    thread->depth += returned;
    hooks_return(thread, slot, result);
    thread->depth -= returned;
    end();
}

void on_scattered_access(struct instruction *at) {
    void *context = dr_get_current_drcontext();
    dr_mcontext_t state = {.size = sizeof state, .flags = DR_MC_ALL};
    dr_get_mcontext(context, &state);
    instr_t *instr = instr_create(context);
    decode(context, (byte *)(at->offset + config.images[at->image].bias), instr);
    special_scattered(begin(context), at, instr, &state);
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
    struct thread *thread = spare_threads;
    if (thread) {
        spare_threads = thread->next_spare;
        memset(thread->registers, 0, sizeof thread->registers);
        thread->node = thread->depth = thread->in_allocator = thread->pending_count = 0;
    } else {
        thread = store_reserve(sizeof *thread);
        thread->records = store_reserve(BUFFER_WORDS * sizeof *thread->records);
        thread->frames = store_reserve((MOST_FRAMES + 1) * sizeof *thread->frames);
    }
    end();
    thread->slots = instrument_thread_slots();
    *thread->slots = (struct slots){.next_record = thread->records, .blocks_left = BUFFERED_BLOCKS};
    dr_set_tls_field(context, thread);
}

static void on_thread_exit(void *context) {
    struct thread *thread = begin(context);
    thread->next_spare = spare_threads;
    spare_threads = thread;
    end();
}

static bool wants_system_call(void *context, int number) {
    (void)context, (void)number;
    return true;
}

// Traces are added up, so what one has reported must not be counted in the next.
static void restart_counts(void) {
    for (struct block *block = instrument_blocks; block; block = block->next)
        block->runs = 0;
    for (uint32_t id = 1; id < instrument_instruction_count; id++)
        instrument_instructions[id].runs = 0;
    for (uint32_t id = 1; id < objects.context_count; id++)
        objects.contexts[id].count = 0;
    for (uint32_t id = 1; id < calls.count; id++)
        calls.nodes[id].calls = calls.nodes[id].accesses = calls.nodes[id].secret_accesses = 0;
    kernel_tagged_output = 0;
}

static bool before_system_call(void *context, int number) {
    kernel_before_call(begin(context), context);
    if (number == SYS_execve || number == SYS_execveat) {
        output_write();
        restart_counts();
    }
    end();
    return true;
}

static void after_system_call(void *context, int number) {
    kernel_after_call(begin(context), context, number);
    end();
}

// The parent reports what ran before the fork.
static void on_fork(void *context) {
    (void)context;
    restart_counts();
}

static dr_signal_action_t on_signal(void *context, dr_siginfo_t *info) {
    bool is_fault =
        info->sig == SIGSEGV || info->sig == SIGBUS || info->sig == SIGILL || info->sig == SIGFPE;
    if (is_fault && info->fault_fragment_info.cache_start_pc) {
        uintptr_t address = (uintptr_t)info->mcontext->pc;
        dr_mutex_lock(lock);
        propagate_until_fault(dr_get_tls_field(context),
                              address - config.images[config_image_at(address)].bias);
        end();
    }
    return DR_SIGNAL_DELIVER;
}

static void on_kernel_transfer(void *context, const dr_kernel_xfer_info_t *transfer) {
    kernel_transfer(begin(context), transfer);
    end();
}

static void on_load(void *context, const module_data_t *module, bool loaded) {
    (void)context, (void)loaded;
    dr_mutex_lock(lock);
    config_image_loaded(module);
    end();
}

static void on_unload(void *context, const module_data_t *module) {
    (void)context;
    dr_mutex_lock(lock);
    config_image_unloaded(module);
    end();
}

DR_EXPORT void dr_client_main(client_id_t id, int argc, const char *argv[]) {
    (void)id;
    if (argc != 2)
        fail("expected the path of a configuration");
    lock = dr_mutex_create();
    config_read(argv[1]);
    objects_start();
    calls_start();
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
    dr_register_exit_event(output_write);
}
