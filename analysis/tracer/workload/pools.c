#include "pools.h"

#include "../shadow.h"
#include "facts.h"
#include "marks.h"

enum { LOWEST_POINTER = 1 << 16, WIDEST_ALIGNMENT = 64, LARGEST_PIECE = 1 << 24, SAMPLE = 64 };

struct candidate {
    uintptr_t result;
    uint64_t arguments[WATCHED_ARGUMENTS];
    bool votes[WATCHED_ARGUMENTS]; // Whether a result followed the last by this argument.
};

static struct map reported;

static bool is_new(uint64_t function, const struct spot *spot, uintptr_t start, uint64_t detail) {
    uint64_t where = holder_is_variable(spot->holder) ? start - spot->base : 0;
    uint64_t key = hash_step(hash_step(hash_step(detail, function), spot->holder->id), where);
    uint64_t *was_reported = map_at(&reported, key);
    return !(*was_reported)++;
}

static bool follows(uintptr_t last, uint64_t size, uintptr_t result) {
    for (uint64_t mask = 0; size && size <= LARGEST_PIECE && mask < WIDEST_ALIGNMENT;
         mask = 2 * mask + 1)
        if (result == ((last + size + mask) & ~mask) || result == last + ((size + mask) & ~mask))
            return true;
    return false;
}

// As with `memcpy` and `mempcpy`.
static bool is_made_of_arguments(const uint64_t *arguments, uintptr_t result) {
    return result == arguments[0] || result == arguments[0] + arguments[2];
}

static bool may_be_arena(const struct spot *spot) {
    return spot->object && spot->holder && !spot->object->is_read_only &&
           !spot->object->is_stream_buffer && spot->holder->kind != HOLDER_POOL;
}

static void report(const struct instruction *function, unsigned argument, const struct spot *spot,
                   uintptr_t start, size_t size) {
    if (!is_new(place_of(function), spot, start, argument + 1))
        return;
    FACT(FACT_POOL, place_of(function), argument);
    holder_append(spot->holder, start - spot->base, start + size - spot->base);
}

static void judge(struct task *task, struct candidate *candidate, uintptr_t result) {
    const struct activation *call = task->top;
    for (unsigned i = 0; i < WATCHED_ARGUMENTS; i++) {
        bool advances = follows(candidate->result, candidate->arguments[i], result);
        if (!advances && !candidate->votes[i])
            continue;
        struct spot spot;
        layout_find(task, result, &spot);
        if (!may_be_arena(&spot) || call->arguments[i] > spot.high - result)
            continue;
        if (advances && candidate->result >= spot.low) {
            candidate->votes[i] = true;
            report(call->entry, i, &spot, candidate->result, candidate->arguments[i]);
        }
        if (candidate->votes[i])
            report(call->entry, i, &spot, result, call->arguments[i]);
    }
}

void pools_watch_result(struct task *task, uintptr_t result) {
    const struct activation *call = task->top;
    if (result < LOWEST_POINTER || result >> 47 || task->in_allocator || !call->call_is_own)
        return;
    struct candidate **candidate = &notes[call->entry->id].candidate;
    if (!*candidate)
        *candidate = store_take(sizeof **candidate);
    bool has_votes = false;
    for (int i = 0; i < WATCHED_ARGUMENTS; i++)
        has_votes |= (*candidate)->votes[i];
    if (!has_votes && is_made_of_arguments(call->arguments, result))
        return;
    judge(task, *candidate, result);
    (*candidate)->result = result;
    for (int i = 0; i < WATCHED_ARGUMENTS; i++)
        (*candidate)->arguments[i] = call->arguments[i];
}

static void rule_out(const struct hook *hook) {
    uint64_t function = fact_place(hook->image, hook->offset);
    if (!(*map_at(&reported, function))++)
        FACT(FACT_NO_POOL, function);
}

static bool holds_data(uintptr_t start, size_t size) {
    uint8_t bytes[SAMPLE] = {0};
    dr_safe_read((void *)start, size < SAMPLE ? size : SAMPLE, bytes, NULL);
    uint8_t all = 0;
    for (size_t i = 0; i < SAMPLE; i++)
        all |= bytes[i];
    return all;
}

void pools_handed_out(struct task *task, const struct hook *hook, uintptr_t start, size_t size) {
    if (!start || !size || size > LARGEST_PIECE)
        return;
    struct object *old = layout_object(LEVEL_PIECE, start);
    bool came_from_inner =
        old && old->start == start && old->pool != hook && old->serial > task->serial_at_pool_entry;
    if (came_from_inner)
        return;
    if (old && old->read_in_call == task->serial_at_pool_entry)
        rule_out(hook);
    layout_remove(LEVEL_PIECE, start, start + size);
    struct spot spot;
    layout_find(task, start, &spot);
    // What stood in for a piece of shared memory would not be shared.
    if (!may_be_arena(&spot) || size > spot.high - start || spot.object->is_shared) {
        rule_out(hook);
        return;
    }
    // Large requests are often passed on to `malloc`.
    if (spot.object->start == start && spot.object->end == start + size)
        return;
    uint64_t function = fact_place(hook->image, hook->offset);
    if (is_new(function, &spot, start, 0)) {
        FACT(FACT_ARENA, function);
        holder_append(spot.holder, start - spot.base, start + size - spot.base);
    }
    struct holder *holder =
        holder_of_chain(task, HOLDER_POOL, (uint64_t[]){function, hook->length.number}, 2);
    tags_fill(start, start + size, 0);
    layout_add(LEVEL_PIECE, (struct object){.start = start,
                                            .end = start + size,
                                            .holder = holder,
                                            .pool = hook,
                                            .is_stale = holds_data(start, size)});
}

// A piece must work as well anywhere else. It does not if the allocator reads it to hand it out
// again, as with a free list, if it comes with contents, as from a parser, or if it is used
// together with the next.
void pools_check_access(const struct task *task, struct object *piece, uintptr_t start,
                        uintptr_t end, bool stores) {
    if (!stores && task->in_pool)
        piece->read_in_call = task->serial_at_pool_entry;
    if ((!stores && piece->is_stale) || start < piece->start || end > piece->end)
        rule_out(piece->pool);
    piece->is_stale = false;
}

// So it is with an allocator that multiplies two arguments, of which one was taken for the size.
void pools_check_overrun(const struct spot *spot, uintptr_t start) {
    if (!spot->object || !spot->object->has_inner || start != spot->low ||
        !(*shadow_tags(start - 1) & DIRECT_TAGS))
        return;
    const struct object *piece = layout_object(LEVEL_PIECE, start - 1);
    if (piece)
        rule_out(piece->pool);
}
