#include "stack.h"

#include "../instrument.h"
#include "../shadow.h"
#include "facts.h"
#include "loans.h"
#include "marks.h"

enum { MOST_CONTEXTS = 1 << 28, RETURN_ADDRESS = 8 };

static struct context {
    struct instruction *at;
    uint32_t rest;
    uint32_t shorter; // The same without its outermost instruction.
    unsigned length;
} * contexts;
static struct map context_ids;

uint32_t context_push(struct instruction *at, uint32_t context) {
    if (contexts[context].length == TOUCH_DEPTH)
        context = contexts[context].shorter;
    uint64_t *found = map_at(&context_ids, (uint64_t)context << 32 | at->id);
    if (*found)
        return *found;
    if (context_ids.used == MOST_CONTEXTS)
        fail("too many call chains");
    uint32_t id = *found = context_ids.used;
    uint32_t shorter = context ? context_push(at, contexts[context].shorter) : 0;
    contexts[id] = (struct context){at, context, shorter, contexts[context].length + 1};
    return id;
}

unsigned context_places(uint32_t context, uint64_t places[TOUCH_DEPTH]) {
    unsigned count = 0;
    for (; context; context = contexts[context].rest)
        places[count++] = place_of(contexts[context].at);
    return count;
}

void stack_settle(struct task *task) {
    const struct activation *top = task->top;
    task->path = top->path;
    task->key = (uint64_t)top->context << 3 | top->in_sandbox << 2 | task->in_allocator << 1 |
                top->is_picked;
    uintptr_t region = top->slot & ~(REGION_SIZE - 1);
    task->frame_floor = top->slot - region > LARGEST_FRAME ? top->slot - LARGEST_FRAME : region;
    task->frame_high = top->slot + RETURN_ADDRESS;
    task->frame_to_tags = (uintptr_t)shadow_tags(top->slot) - top->slot;
}

void stack_start(struct task *task, uintptr_t stack_pointer) {
    if (!contexts)
        contexts = store_reserve(MOST_CONTEXTS * sizeof *contexts);
    task->top = task->last_reached = task->stack;
    *task->top = (struct activation){
        .slot = stack_pointer, .lowest_secret = stack_pointer, .saved = stack_pointer};
    task->stack_pointer = stack_pointer;
    stack_settle(task);
}

struct activation *stack_push(struct task *task, struct instruction *call, bool is_own,
                              uintptr_t slot, uint32_t context) {
    const struct activation *caller = task->top;
    if (caller == task->stack + MOST_FRAMES)
        fail("the call stack is too deep to trace");
    struct activation *top = ++task->top;
    top->slot = top->lowest_secret = top->saved = task->stack_pointer = slot;
    top->path = hash_step(caller->path + slot, (uintptr_t)call);
    top->call = call;
    top->entry = top->place = NULL;
    top->entry_context = top->context = context;
    top->accesses = task->accesses;
    top->far_stores = task->far_stores;
    top->reached = 0;
    top->call_is_own = is_own;
    top->is_picked = false;
    top->in_model = call && !is_own && caller->in_model;
    top->in_sandbox = call && caller->in_sandbox;
    stack_settle(task);
    return top;
}

static void count_call(const struct task *task, struct activation *frame) {
    if (!frame->call_is_own)
        return;
    notes[frame->call->id].calls++;
    notes[frame->call->id].accesses += task->accesses - frame->accesses;
    frame->accesses = task->accesses;
}

void stack_pop(struct task *task) {
    struct activation *frame = task->top--;
    count_call(task, frame);
    if (frame->lowest_secret < frame->slot)
        marks_release_frame(frame);
    stack_settle(task);
}

// A handler may run on another stack. Its return leads to `sigreturn`, which ends its activation.
static bool has_ended(const struct task *task, const struct activation *frame) {
    if (frame == task->stack)
        return false;
    return task->stack_pointer > frame->slot + (frame->call ? 0 : RETURN_ADDRESS);
}

void stack_cross(struct task *task, struct instruction *first, bool may_be_own) {
    while (has_ended(task, task->top))
        stack_pop(task);
    struct activation *top = task->top;
    if (task->stack_pointer != top->slot)
        return;
    if (top->lowest_secret < top->slot && task->code->raises_stack)
        marks_release_frame(top);
    loans_cross(task, first);
    uint32_t context = top->context;
    if (may_be_own && first->image && !top->is_picked) {
        top->entry = top->entry ? top->entry : first;
        top->place = first;
        top->context = top->entry_context;
        top->in_model = false;
    } else {
        if (top->place)
            top->context = context_push(task->code->last, top->entry_context);
        top->place = NULL;
        top->in_model |= first->role == ROLE_DOMAIN;
    }
    if (context != top->context)
        stack_settle(task);
}

static bool frame_holds(const struct task *task, const struct activation *frame, uintptr_t address,
                        uintptr_t *low, uintptr_t *high) {
    *high = frame->slot + RETURN_ADDRESS;
    *low = frame == task->top ? task->stack_pointer - STACK_MARGIN : frame[1].slot + RETURN_ADDRESS;
    // So far down lies another stack: a coroutine's, or that of a signal's handler.
    if (*high - *low > LARGEST_FRAME)
        *low = *high - STACK_MARGIN;
    return address >= *low && address < *high;
}

struct activation *stack_find(struct task *task, uintptr_t address, uintptr_t *low,
                              uintptr_t *high) {
    if (frame_holds(task, task->top, address, low, high))
        return task->top;
    if (task->last_reached < task->top && frame_holds(task, task->last_reached, address, low, high))
        return task->last_reached;
    bool is_one_stack = task->stack->slot - task->top->slot < REGION_SIZE;
    if (is_one_stack && (address < task->top->slot || address > task->stack->slot))
        return NULL;
    for (struct activation *frame = task->top; frame-- > task->stack;)
        if (frame_holds(task, frame, address, low, high))
            return task->last_reached = frame;
    return NULL;
}

void stack_note_reach(struct task *task, struct activation *frame) {
    unsigned mark = frame - task->stack + 1;
    for (struct activation *below = task->top; below > frame && below->call; below--) {
        if (below->reached == mark)
            return;
        below->reached = mark;
        if (below->call_is_own)
            fact_pair(FACT_REACH, below->call, frame->place);
    }
}

unsigned stack_chain(const struct task *task, uint64_t chain[CHAIN_DEPTH]) {
    unsigned count = 0;
    for (const struct activation *frame = task->top; frame->call && count < CHAIN_DEPTH; frame--)
        if (frame->call->role != ROLE_SYSTEM && frame->call->image)
            chain[count++] = place_of(frame->call) + frame->call->length;
    return count;
}

bool stack_called_by_system(const struct task *task) {
    return !task->top->call || task->top->call->role == ROLE_SYSTEM;
}

void stack_send_costs(void) {
    for (struct task *task = tasks; task; task = task->next)
        for (struct activation *frame = task->top; task->code && frame > task->stack; frame--)
            count_call(task, frame);
    for (uint32_t id = 1; id < instrument_instruction_count; id++)
        if (notes[id].calls)
            FACT(FACT_COST, place_of(&instrument_instructions[id]), notes[id].calls,
                 notes[id].accesses);
    stack_forget_costs();
}

void stack_forget_costs(void) {
    for (uint32_t id = 1; id < instrument_instruction_count; id++)
        if (notes[id].calls)
            notes[id].calls = notes[id].accesses = 0;
}
