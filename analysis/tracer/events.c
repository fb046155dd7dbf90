#include "events.h"

#include "instrument.h"
#include "observer.h"
#include "special.h"

#include <signal.h>

static void *lock;

void events_lock(void) {
    dr_mutex_lock(lock);
}

void events_unlock(void) {
    dr_mutex_unlock(lock);
}

struct thread *events_begin(void *context) {
    struct thread *thread = context ? dr_get_tls_field(context) : NULL;
    events_lock();
    if (thread)
        observer_replay(thread, NULL);
    return thread;
}

void on_buffer_full(void) {
    events_begin(dr_get_current_drcontext());
    events_unlock();
}

void on_scattered_access(struct instruction *at) {
    void *context = dr_get_current_drcontext();
    dr_mcontext_t state = {.size = sizeof state, .flags = DR_MC_ALL};
    dr_get_mcontext(context, &state);
    instr_t *instr = instr_create(context);
    decode(context, (byte *)(at->offset + config.images[at->image].bias), instr);
    special_scattered(events_begin(context), at, instr, &state);
    events_unlock();
    instr_destroy(context, instr);
}

static dr_emit_flags_t on_block(void *context, void *tag, instrlist_t *code, bool for_trace,
                                bool translating) {
    (void)tag, (void)for_trace, (void)translating;
    events_lock();
    instrument_block(context, code);
    events_unlock();
    return DR_EMIT_STORE_TRANSLATIONS;
}

static bool wants_system_call(void *context, int number) {
    (void)context, (void)number;
    return true;
}

static dr_signal_action_t on_signal(void *context, dr_siginfo_t *info) {
    bool is_fault =
        info->sig == SIGSEGV || info->sig == SIGBUS || info->sig == SIGILL || info->sig == SIGFPE;
    if (is_fault && info->fault_fragment_info.cache_start_pc) {
        uintptr_t address = (uintptr_t)info->mcontext->pc;
        uint64_t offset = address - config.images[config_image_at(address)].bias;
        events_lock();
        observer_replay(dr_get_tls_field(context), &offset);
        events_unlock();
    }
    return DR_SIGNAL_DELIVER;
}

void events_start(void) {
    lock = dr_mutex_create();
    instrument_start();
    dr_register_bb_event(on_block);
    dr_register_filter_syscall_event(wants_system_call);
    dr_register_signal_event(on_signal);
}
