// Replays what a thread recorded, and keeps its stack of calls.
#include "../branches.h"
#include "../leaks/follow.h"
#include "../observer.h"
#include "compile.h"
#include "facts.h"
#include "holders.h"
#include "pools.h"
#include "process.h"
#include "values.h"

enum { BATCHES_PER_FLUSH = 4096 };

static struct map visits;

static bool is_own(const struct task *task, const struct code *code) {
    return code->first->role == ROLE_PROGRAM && code->first->image && !code->is_stub &&
           !task->top->is_picked;
}

static struct visit *make_visit(struct task *task, struct code *code) {
    struct visit *visit = store_take(sizeof *visit + code->memo_count * sizeof *visit->memos);
    visit->key = task->key;
    visit->is_own = is_own(task, code);
    visit->callee_context = task->top->context;
    if (visit->is_own && code->ending == ENDS_IN_CALL)
        visit->callee_context = context_push(code->last, task->top->context);
    for (unsigned i = 0; i < code->memo_count; i++) {
        visit->memos[i].plain_index = visit->memos[i].not_rewritten = UINT64_MAX;
        visit->memos[i].not_a_worker = visit->is_own ? DIRECT_TAGS * EACH_BYTE : 0;
    }
    if (visit->is_own && !code->has_run)
        FACT(FACT_BLOCK, place_of(code->first),
             code->last->offset + code->last->length - code->first->offset);
    code->has_run |= visit->is_own;
    return visit;
}

static struct visit *find_visit(struct task *task, struct code *code) {
    uint64_t *found = map_at(&visits, hash_step(hash_step(0, (uintptr_t)code), task->key));
    if (!*found)
        *found = (uintptr_t)make_visit(task, code);
    return code->visit = (struct visit *)*found;
}

static void arrive(struct task *task, const struct code *code, const struct visit *visit) {
    if (code->is_stub)
        return;
    if (visit->is_own && task->leading->last_target != code) {
        task->leading->last_target = code;
        fact_pair(FACT_INDIRECT, task->leading_at, code->first);
    }
    task->leading = NULL;
}

static void run_call(struct task *task, const struct code *code, const uint64_t *recorded) {
    struct visit *visit = task->visit;
    const struct instruction *maker = task->top->call_is_own ? task->top->call : NULL;
    if (visit->is_own && (visit->last_maker != maker || !visit->has_called)) {
        visit->last_maker = maker;
        visit->has_called = true;
        fact_pair(FACT_CALL, code->last, maker);
    }
    struct activation *callee =
        stack_push(task, code->last, visit->is_own, recorded[RECORDED_SLOT], visit->callee_context);
    for (int i = 0; i < WATCHED_ARGUMENTS; i++)
        callee->arguments[i] = recorded[RECORDED_ARGUMENTS + i];
}

static void run_ending(struct task *task, const struct code *code, const uint64_t *recorded) {
    if (code->ending == ENDS_IN_RETURN) {
        if (task->top->entry && task->top->far_stores != task->far_stores)
            pools_watch_result(task, recorded[1]);
        return;
    }
    if (task->visit->is_own && !code->is_direct_call) {
        task->leading = task->visit;
        task->leading_at = code->last;
    }
    if (code->ending == ENDS_IN_JUMP)
        return;
    if (code->ending == ENDS_IN_CALL)
        run_call(task, code, recorded);
    task->top->strings[0] = recorded[RECORDED_ARGUMENTS];
    task->top->strings[1] = recorded[RECORDED_ARGUMENTS + 1];
    if (code->picks) {
        task->top->is_picked = true;
        stack_settle(task);
    }
}

static inline void enter_block(struct task *task, struct code *code, uintptr_t stack_pointer) {
    task->stack_pointer = stack_pointer;
    if (stack_pointer >= task->top->slot)
        stack_cross(task, code->first, code->first->role == ROLE_PROGRAM && !code->is_stub);
    uintptr_t low = stack_pointer - STACK_MARGIN;
    task->frame_low = low > task->frame_floor ? low : task->frame_floor;
    struct visit *visit = code->visit->key == task->key ? code->visit : find_visit(task, code);
    if (task->leading)
        arrive(task, code, visit);
    task->code = code;
    task->visit = visit;
    task->accesses += code->access_count;
    task->far_stores += code->far_stores;
}

static unsigned flows_before(const struct code *code, const uint64_t *faulted) {
    unsigned count = code->block->flow_count;
    while (faulted && count && code->block->flows[count - 1].at->offset >= *faulted)
        count--;
    return count;
}

static void run_cut_block(struct task *task, const uint64_t *record, unsigned count) {
    struct code *code = (struct code *)record[0];
    if (!code->cut_replay || code->cut_count != count)
        code->cut_replay = compile_flows(code, count, 0);
    code->cut_count = count;
    enter_block(task, code, record[1]);
    code->cut_replay(task, record + RECORD_HEADER, task->visit->memos);
}

// The block's function must be masked if it computes with a secret that came in a register.
static void note_handler(struct task *task, const struct code *code) {
    task->taken_tags = 0;
    if (!task->visit->is_own || task->visit->was_handed_secret)
        return;
    task->visit->was_handed_secret = true;
    uint64_t places[TOUCH_DEPTH];
    fact_send(FACT_HANDLER, places, context_places(stack_touch(task, code->first), places));
}

static replayer *choose_replay(struct task *task, struct code *code) {
    unsigned count = branches_enter(&task->thread, code->block);
    if (!count)
        return code->replay;
    static struct map steered;
    uint64_t *found = map_at(&steered, (uintptr_t)code << 16 | count);
    if (!*found)
        *found = (uintptr_t)compile_flows(code, code->block->flow_count, count);
    return (replayer *)*found;
}

static void run_block(struct task *task, const uint64_t *record) {
    struct code *code = (struct code *)record[0];
    enter_block(task, code, record[1]);
    choose_replay(task, code)(task, record + RECORD_HEADER, task->visit->memos);
    if (task->taken_tags)
        note_handler(task, code);
    branches_leave(&task->thread, code->block);
    if (code->ending != ENDS_PLAINLY)
        run_ending(task, code, record + code->record_size - code->last_recorded);
}

void observer_replay(struct thread *thread, const uint64_t *faulted) {
    struct task *task = (struct task *)thread;
    static unsigned batches;
    const uint64_t *record = task->thread.records;
    const uint64_t *end = task->thread.slots->next_record;
    if (record == end)
        return;
    if (!task->code)
        process_start_thread(task, record[1]);
    if (!task->knows_thread_locals)
        process_find_thread_locals(task);
    if (settings.shares)
        process_find_masked_variables();
    while (record < end) {
        struct code *code = (struct code *)record[0];
        const uint64_t *next = record + code->record_size;
        if (settings.checks_leaks)
            follow_block(task, code, record, flows_before(code, next == end ? faulted : NULL));
        else if (next == end && faulted)
            run_cut_block(task, record, flows_before(code, faulted));
        else
            run_block(task, record);
        record = next;
    }
    if (settings.checks_leaks)
        follow_end_batch(task);
    task->thread.slots->next_record = task->thread.records;
    task->thread.slots->blocks_left = BUFFERED_BLOCKS;
    values_search_stored(task);
    if (++batches % BATCHES_PER_FLUSH == 0 || faulted) {
        holders_flush();
        facts_flush();
    }
}
