#include "hooks.h"

#include "objects.h"

#include <string.h>

static bool is_allocator(const struct hook *hook) {
    return hook->action <= ACTION_FREE;
}

static void clear_register(struct thread *thread, unsigned tags) {
    memset(&thread->registers[tags], 0, 8);
}

static void watch_newest(struct thread *thread) {
    unsigned count = thread->pending_count;
    thread->slots->minus_watched_slot = count ? -thread->pending[count - 1].slot : 0;
}

static bool called_from(const struct thread *thread, unsigned image) {
    const struct instruction *call = thread->depth ? thread->frames[thread->depth - 1].call : NULL;
    return image && call && call->image == image;
}

static void enter(struct thread *thread, const struct pending *call) {
    const struct hook *hook = call->hook;
    if (called_from(thread, hook->except_from) || thread->in_allocator)
        return;
    if (hook->action == ACTION_WIPE) {
        struct object *object = object_at(config_evaluate(&hook->pointer, call->arguments, 0));
        if (object)
            object->wiped = true;
        return;
    }
    if (is_allocator(hook)) {
        // A size that came from a key's length would tag the allocator's own records.
        clear_register(thread, GPR(RDI));
        clear_register(thread, GPR(RSI));
        clear_register(thread, GPR(RDX));
        if (hook->action == ACTION_FREE)
            object_freed(thread, call->arguments[0]);
        thread->in_allocator++;
    }
    if (thread->pending_count == MOST_PENDING)
        fail("hooked calls are nested too deeply");
    thread->pending[thread->pending_count++] = *call;
}

static const struct pending *pop_pending(struct thread *thread) {
    const struct pending *call = &thread->pending[--thread->pending_count];
    thread->in_allocator -= is_allocator(call->hook);
    return call;
}

void hooks_enter(struct thread *thread, const struct instruction *entry,
                 const dr_mcontext_t *state) {
    // Calls that were left by longjmp or an exception never return.
    while (thread->pending_count && thread->pending[thread->pending_count - 1].slot < state->rsp)
        pop_pending(thread);
    struct pending call = {
        .slot = state->rsp,
        .arguments = {state->rdi, state->rsi, state->rdx, state->rcx, state->r8, state->r9}};
    dr_safe_read((void *)(state->rsp + 8), sizeof(uint64_t) * (ARGUMENTS - REGISTER_ARGUMENTS),
                 &call.arguments[REGISTER_ARGUMENTS], NULL);
    for (call.hook = config.hooks; call.hook < config.hooks + config.hook_count; call.hook++)
        if (config_hook_is_at(call.hook, entry->image, entry->offset))
            enter(thread, &call);
    watch_newest(thread);
}

static void leave(struct thread *thread, const struct pending *call, uint64_t result) {
    const struct hook *hook = call->hook;
    uint64_t pointer = config_evaluate(&hook->pointer, call->arguments, result);
    uint64_t length = config_evaluate(&hook->length, call->arguments, result);
    uint64_t extra = config_evaluate(&hook->extra, call->arguments, result);
    if (hook->action == ACTION_PUBLIC || hook->action == ACTION_CONNECTION) {
        if (pointer && length <= LARGEST_OUTPUT && extra == hook->expected)
            objects_declassify(pointer, length, hook->action == ACTION_PUBLIC ? 0 : TAG_CONNECTION);
        return;
    }
    clear_register(thread, GPR(RAX));
    if (pointer && (hook->action == ACTION_ALLOCATE || hook->action == ACTION_REALLOCATE))
        object_allocated(thread, pointer, length * extra,
                         hook->action == ACTION_REALLOCATE ? call->arguments[0] : 0);
}

void hooks_return(struct thread *thread, uintptr_t slot, uint64_t result) {
    while (thread->pending_count && thread->pending[thread->pending_count - 1].slot == slot)
        leave(thread, pop_pending(thread), result);
    watch_newest(thread);
}
