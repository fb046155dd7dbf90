#include "replay.h"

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
        visit->memos[i].plain_index = UINT64_MAX;
        visit->memos[i].not_a_worker = visit->is_own ? UINT64_MAX : 0;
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

static void run_cut_block(struct task *task, const uint64_t *record, uint64_t offset) {
    struct code *code = (struct code *)record[0];
    unsigned count = code->block->flow_count;
    while (count && code->block->flows[count - 1].at->offset >= offset)
        count--;
    if (!code->cut_replay || code->cut_count != count)
        code->cut_replay = compile_flows(code, count);
    code->cut_count = count;
    enter_block(task, code, record[1]);
    code->cut_replay(task, record + RECORD_HEADER, task->visit->memos);
}

static void run_records(struct task *task, const uint64_t *faulted) {
    static unsigned batches;
    const uint64_t *record = task->thread.records;
    const uint64_t *end = task->thread.slots->next_record;
    if (record == end)
        return;
    if (!task->code)
        process_start_thread(task, record[1]);
    if (!task->knows_thread_locals)
        process_find_thread_locals(task);
    while (record < end) {
        struct code *code = (struct code *)record[0];
        const uint64_t *next = record + code->record_size;
        if (next == end && faulted) {
            run_cut_block(task, record, *faulted);
            break;
        }
        enter_block(task, code, record[1]);
        code->replay(task, record + RECORD_HEADER, task->visit->memos);
        if (code->ending != ENDS_PLAINLY)
            run_ending(task, code, next - code->last_recorded);
        record = next;
    }
    task->thread.slots->next_record = task->thread.records;
    task->thread.slots->blocks_left = BUFFERED_BLOCKS;
    values_search_stored(task);
    if (++batches % BATCHES_PER_FLUSH == 0) {
        holders_flush();
        facts_flush();
    }
}

void replay_records(struct task *task) {
    run_records(task, NULL);
}

void replay_until_fault(struct task *task, uint64_t offset) {
    run_records(task, &offset);
}
