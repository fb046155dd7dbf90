#include "rules.h"

#include "../words.h"
#include "facts.h"
#include "loans.h"
#include "marks.h"
#include "memory.h"
#include "pools.h"
#include "values.h"

// Of glibc's FILE, which programs have compiled in.
enum { STREAM_DESCRIPTOR = 112, STREAM_CANNOT_READ = 4 };
enum { SMALLEST_KEYED_STACK = 1 << 20 };

static bool is_allocator(const struct hook *hook) {
    return hook->action <= ACTION_FREE;
}

static void clear_register(struct task *task, unsigned tags) {
    *(word *)&task->thread.registers[tags] = 0;
}

static uint64_t evaluate(const struct value *value, const struct awaited *call, uint64_t result) {
    return config_evaluate(value, call->arguments, result);
}

static uintptr_t pointer_of(const struct awaited *call, uint64_t result) {
    return config_real(evaluate(&call->hook->pointer, call, result));
}

static int stream_field(uintptr_t stream, size_t offset) {
    int field = -1;
    dr_safe_read((void *)(stream + offset), sizeof field, &field, NULL);
    return field;
}

static void make_secret(struct task *task, const struct hook *hook, uintptr_t start, size_t size) {
    if (!start || !size || size > LARGEST_OUTPUT)
        return;
    FACT(FACT_READ, hook->expected);
    if (hook->action == ACTION_SECRET && !(tags_union(start, start + size) & DIRECT_TAGS))
        values_offer(task, start, size);
    memory_fill(task, start, size, COPY_TAGS);
}

static void make_public(struct task *task, uintptr_t start, size_t size) {
    if (start && size <= LARGEST_OUTPUT)
        memory_declassify(task, start, size);
}

static void print(struct task *task, const struct awaited *call, size_t size) {
    const struct hook *hook = call->hook;
    int file = hook->expected < ARGUMENTS
                   ? stream_field(call->arguments[hook->expected], STREAM_DESCRIPTOR)
                   : 1;
    // A stream without a descriptor writes to memory.
    if (file >= 0 && size <= LARGEST_OUTPUT)
        memory_send(task, task->top->context, call->pointer, size, file);
}

static void enter_allocator(struct task *task, struct awaited *call) {
    struct object *old = NULL;
    if (call->hook->action != ACTION_ALLOCATE) {
        call->arguments[0] = config_real(call->arguments[0]);
        old = layout_object(LEVEL_BLOCK, call->arguments[0]);
    }
    if (old && call->hook->action == ACTION_REALLOCATE) {
        struct spot spot;
        layout_find(task, old->start, &spot);
        loans_touch(task, &spot, old->start, old->start + 1);
    }
    if (old && old->start == call->arguments[0] && call->hook->action == ACTION_FREE) {
        layout_remove(LEVEL_BLOCK, old->start, old->end);
    } else if (old && old->start == call->arguments[0]) {
        call->old_size = old->end - old->start;
        call->old_holder = old->holder;
        layout_move_away(old);
    }
    task->in_allocator = true;
    stack_settle(task);
}

// The image that made a call, or 0. A gate calls for whoever came to it.
static unsigned calling_image(const struct task *task, const struct awaited *call) {
    if (!settings.checks_leaks)
        return task->top->call ? task->top->call->image : 0;
    uint64_t returns_to;
    config_load(call->slot, sizeof returns_to, &returns_to);
    unsigned image = config_image_at(returns_to);
    return image == settings.runtime && task->last_call ? task->last_call->image : image;
}

static bool is_excepted(const struct task *task, const struct awaited *call) {
    const struct hook *hook = call->hook;
    if (!hook->except_from)
        return false;
    unsigned image = calling_image(task, call);
    // What a library hands to itself stays in its own domain.
    bool makes_secret = hook->action == ACTION_SECRET || hook->action == ACTION_SECRET_WRITTEN;
    return makes_secret ? config.images[image].role == ROLE_DOMAIN : image == hook->except_from;
}

// Returns whether the call's return matters.
static bool enter(struct task *task, struct awaited *call) {
    const struct hook *hook = call->hook;
    if (task->in_allocator || is_excepted(task, call))
        return false;
    if (is_allocator(hook) || hook->action == ACTION_POOL) {
        // A size that came from a key's length would tag the allocator's own records.
        clear_register(task, GPR(RDI));
        clear_register(task, GPR(RSI));
        clear_register(task, GPR(RDX));
    }
    if (is_allocator(hook)) {
        enter_allocator(task, call);
        return true;
    }
    if (hook->pointer.source != FROM_RESULT)
        call->pointer = pointer_of(call, 0);
    switch (hook->action) {
    case ACTION_SECRET:
        make_secret(task, hook, call->pointer, evaluate(&hook->length, call, 0));
        return false;
    case ACTION_PRINT:
        print(task, call, evaluate(&hook->length, call, 0) * evaluate(&hook->extra, call, 0));
        return false;
    case ACTION_PUBLIC_ARGUMENT:
        make_public(task, call->pointer, evaluate(&hook->length, call, 0));
        return true;
    case ACTION_POOL:
        if (!task->in_pool) {
            task->in_pool = hook;
            task->serial_at_pool_entry = ++layout_serial;
        }
        return true;
    default:
        return true;
    }
}

static const struct awaited *newest(const struct task *task) {
    return task->awaited_count ? &task->awaited[task->awaited_count - 1] : NULL;
}

static const struct awaited *pop(struct task *task) {
    const struct awaited *call = &task->awaited[--task->awaited_count];
    if (is_allocator(call->hook)) {
        task->in_allocator = false;
        stack_settle(task);
    }
    if (call->hook == task->in_pool)
        task->in_pool = NULL;
    return call;
}

static void watch_newest(struct task *task) {
    task->thread.slots->minus_watched_slot = newest(task) ? -newest(task)->slot : 0;
}

static const struct notes *find_hooks(const struct instruction *entry) {
    struct notes *known = &notes[entry->id];
    if (known->hooks_end)
        return known;
    for (unsigned i = 0; i < config.hook_count; i++) {
        if (config_hook_is_at(&config.hooks[i], entry->image, entry->offset)) {
            known->first_hook = known->hooks_end ? known->first_hook : i;
            known->hooks_end = i + 1;
        }
    }
    return known;
}

// A gate may lead to another stack, which lies higher.
static bool is_left(const struct awaited *call, uintptr_t stack_pointer) {
    return call->slot < stack_pointer &&
           (!settings.runtime || stack_pointer - call->slot < SMALLEST_KEYED_STACK);
}

void rules_enter(struct task *task, struct instruction *entry, const dr_mcontext_t *state) {
    // Calls that were left by longjmp or an exception never return.
    while (newest(task) && is_left(newest(task), state->rsp))
        pop(task);
    task->stack_pointer = state->rsp;
    if (entry->role != ROLE_PROGRAM && !settings.checks_leaks)
        stack_cross(task, entry, false);
    struct awaited call = {
        .slot = state->rsp,
        .arguments = {state->rdi, state->rsi, state->rdx, state->rcx, state->r8, state->r9}};
    uint64_t *stacked = &call.arguments[REGISTER_ARGUMENTS];
    enum { STACKED = ARGUMENTS - REGISTER_ARGUMENTS };
    if (spans_hold(settings.images[entry->image].copies, entry->offset))
        for (size_t i = 0; i < STACKED; i++)
            config_load(state->rsp + 8 * (i + 1) - MASK_BASE, sizeof *stacked, &stacked[i]);
    else
        dr_safe_read((void *)(state->rsp + 8), STACKED * sizeof *stacked, stacked, NULL);
    const struct notes *known = find_hooks(entry);
    const struct hook *end = config.hooks + known->hooks_end;
    for (call.hook = config.hooks + known->first_hook; call.hook < end; call.hook++) {
        if (!config_hook_is_at(call.hook, entry->image, entry->offset))
            continue;
        if (call.hook->action == ACTION_SANDBOXED) {
            loans_enter(task, entry, call.arguments, call.hook->expected);
            continue;
        }
        if (!enter(task, &call))
            continue;
        if (task->awaited_count == MOST_PENDING)
            fail("hooked calls are nested too deeply");
        task->awaited[task->awaited_count++] = call;
    }
    watch_newest(task);
}

// A stream is known by the calls that allocated its FILE.
static struct holder *holder_of_buffer(uintptr_t stream) {
    if (stream_field(stream, 0) & STREAM_CANNOT_READ)
        return NULL;
    const struct object *opened = layout_object(LEVEL_BLOCK, stream);
    if (!opened || !opened->holder || opened->holder->kind != HOLDER_HEAP)
        return holder_find(HOLDER_STANDARD_INPUT, NULL, 0);
    return holder_find(HOLDER_STREAM, opened->holder->words + 1, opened->holder->word_count - 1);
}

static void add_block(struct task *task, struct object block, size_t kept) {
    tags_fill(block.start + kept, block.end, 0);
    struct object *object = layout_add(LEVEL_BLOCK, block);
    uint8_t tags = tags_union(block.start, block.start + kept);
    if (!tags)
        return;
    struct spot spot;
    layout_find(task, object->start, &spot);
    marks_gained(&spot, block.start, block.start + kept, tags);
    if (tags & TAG_COPY)
        marks_gained(&spot, block.start, block.start + kept, TAG_SECRET);
}

static void leave_allocator(struct task *task, const struct awaited *call, uint64_t result) {
    const struct hook *hook = call->hook;
    bool has_failed = hook->pointer.source != FROM_RESULT && (int)result;
    uintptr_t start = has_failed ? 0 : pointer_of(call, result);
    size_t size = evaluate(&hook->length, call, result) * evaluate(&hook->extra, call, result);
    struct object block = {.start = start, .end = start + (size ? size : 1)};
    if (!start) {
        block = (struct object){.start = call->arguments[0],
                                .end = call->arguments[0] + call->old_size,
                                .holder = call->old_holder};
        if (call->old_size && size)
            add_block(task, block, call->old_size);
        return;
    }
    const struct awaited *outer = newest(task);
    block.made_in_sandbox = task->top->in_sandbox;
    block.is_stream_buffer = outer && outer->hook->action == ACTION_BUFFER;
    block.holder =
        block.is_stream_buffer
            ? holder_of_buffer(outer->arguments[0])
            : holder_of_chain(task, HOLDER_HEAP, &(uint64_t){stack_called_by_system(task)}, 1);
    add_block(task, block, call->old_size < size ? call->old_size : size);
}

// The function has not run yet, so its first block will be made with the hook.
static void move_next_hook(const struct hook *hook, uintptr_t function) {
    struct hook *next = &config.hooks[hook - config.hooks + 1];
    next->image = config_image_at(function);
    next->offset = function - config.images[next->image].bias;
}

static void leave(struct task *task, const struct awaited *call, uint64_t result) {
    const struct hook *hook = call->hook;
    if (is_allocator(hook) || hook->action == ACTION_POOL || hook->action == ACTION_PUBLIC_RESULT)
        clear_register(task, GPR(RAX));
    if (is_allocator(hook)) {
        if (hook->action != ACTION_FREE)
            leave_allocator(task, call, result);
        return;
    }
    bool is_taken_now = hook->pointer.source == FROM_RESULT || hook->action == ACTION_PUBLIC;
    uintptr_t pointer = is_taken_now ? pointer_of(call, result) : call->pointer;
    uint64_t length = evaluate(&hook->length, call, result);
    if (hook->action == ACTION_PUBLIC_ARGUMENT ||
        (hook->action == ACTION_PUBLIC && evaluate(&hook->extra, call, result) == hook->expected))
        make_public(task, pointer, length);
    else if (hook->action == ACTION_SECRET_WRITTEN)
        make_secret(task, hook, pointer, length);
    else if (hook->action == ACTION_POOL)
        pools_handed_out(task, hook, result, length);
    else if (hook->action == ACTION_RESOLVE)
        move_next_hook(hook, result);
}

void rules_return(struct task *task, uintptr_t slot, uint64_t result) {
    while (newest(task) && newest(task)->slot == slot)
        leave(task, pop(task), result);
    watch_newest(task);
}
