// The taint tracer's entry point: connects DynamoRIO's events to the other files, under one lock.
#include "events.h"
#include "hooks.h"
#include "instrument.h"
#include "kernel.h"
#include "objects.h"
#include "output.h"

#include <string.h>
#include <sys/syscall.h>

static struct thread *spare_threads;

void on_hooked_entry(struct instruction *entry) {
    void *context = dr_get_current_drcontext();
    dr_mcontext_t state;
    state.size = sizeof state;
    state.flags = DR_MC_INTEGER | DR_MC_CONTROL;
    dr_get_mcontext(context, &state);
    hooks_enter(events_begin(context), entry, &state);
    events_unlock();
}

void on_watched_return(uintptr_t slot, uint64_t result) {
    struct thread *thread = events_begin(dr_get_current_drcontext());
    // The return has been replayed, but an allocation belongs to the call that it ends.
    unsigned returned = thread->frames[thread->depth].slot == slot;
    thread->depth += returned;
    hooks_return(thread, slot, result);
    thread->depth -= returned;
    events_unlock();
}

static void on_thread_start(void *context) {
    events_lock();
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
    events_unlock();
    thread->slots = instrument_thread_slots();
    *thread->slots = (struct slots){.next_record = thread->records, .blocks_left = BUFFERED_BLOCKS};
    dr_set_tls_field(context, thread);
}

static void on_thread_exit(void *context) {
    struct thread *thread = events_begin(context);
    thread->next_spare = spare_threads;
    spare_threads = thread;
    events_unlock();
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
    kernel_before_call(events_begin(context), context);
    if (number == SYS_execve || number == SYS_execveat) {
        output_write();
        restart_counts();
    }
    events_unlock();
    return true;
}

static void after_system_call(void *context, int number) {
    kernel_after_call(events_begin(context), context, number);
    events_unlock();
}

// The parent reports what ran before the fork.
static void on_fork(void *context) {
    (void)context;
    restart_counts();
}

static void on_kernel_transfer(void *context, const dr_kernel_xfer_info_t *transfer) {
    kernel_transfer(events_begin(context), transfer);
    events_unlock();
}

static void on_load(void *context, const module_data_t *module, bool loaded) {
    (void)context, (void)loaded;
    events_lock();
    config_image_loaded(module);
    events_unlock();
}

static void on_unload(void *context, const module_data_t *module) {
    (void)context;
    events_lock();
    config_image_unloaded(module);
    events_unlock();
}

DR_EXPORT void dr_client_main(client_id_t id, int argc, const char *argv[]) {
    (void)id;
    if (argc != 2)
        fail("expected the path of a configuration");
    config_read(argv[1]);
    objects_start();
    calls_start();
    events_start();
    dr_register_thread_init_event(on_thread_start);
    dr_register_thread_exit_event(on_thread_exit);
    dr_register_pre_syscall_event(before_system_call);
    dr_register_post_syscall_event(after_system_call);
    dr_register_fork_init_event(on_fork);
    dr_register_kernel_xfer_event(on_kernel_transfer);
    dr_register_module_load_event(on_load);
    dr_register_module_unload_event(on_unload);
    dr_register_exit_event(output_write);
}
