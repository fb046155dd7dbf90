#include "marks.h"

#include "../shadow.h"
#include "../system.h"
#include "../words.h"
#include "pools.h"

#include <sys/mman.h>

// Fewer derived bytes may be a length or a pointer.
enum { SHORTEST_COPY = 4, SHORTEST_DERIVED = 16 };
enum { PAGE = 4096, LARGE = 64 * PAGE };

static uintptr_t lesser(uintptr_t a, uintptr_t b) {
    return a < b ? a : b;
}

static uintptr_t greater(uintptr_t a, uintptr_t b) {
    return a > b ? a : b;
}

static uintptr_t region_end(uintptr_t address, uintptr_t end) {
    return lesser((address | (REGION_SIZE - 1)) + 1, end);
}

// Writing only what changes keeps the shadow of untagged memory out of the resident set.
static void fill_shadow(uint8_t *next, const uint8_t *end, uint8_t tags) {
    for (; end - next >= 8; next += 8)
        if (*(word *)next != tags * EACH_BYTE)
            *(word *)next = tags * EACH_BYTE;
    set_low_bytes(next, end - next, tags * EACH_BYTE);
}

void tags_fill(uintptr_t start, uintptr_t end, uint8_t tags) {
    for (uintptr_t stop; start < end; start = stop) {
        stop = region_end(start, end);
        if (!tags && !shadow_regions[(start >> REGION_BITS) % REGION_COUNT])
            continue;
        uint8_t *first = shadow_tags(start), *last = first + (stop - start);
        if (!tags && stop - start >= LARGE) {
            uint8_t *pages = first + -start % PAGE;
            fill_shadow(first, pages, 0);
            first = last - stop % PAGE;
            SYSTEM_CALL(madvise, pages, first - pages, MADV_DONTNEED);
        }
        fill_shadow(first, last, tags);
    }
}

uint8_t tags_union(uintptr_t start, uintptr_t end) {
    uint64_t all = 0;
    for (uintptr_t stop; start < end; start = stop) {
        stop = region_end(start, end);
        const uint8_t *next = shadow_tags(start), *last = next + (stop - start);
        for (; last - next >= 8; next += 8)
            all |= *(const word *)next;
        all |= low_bytes(*(const word *)next, last - next);
    }
    return fold(all);
}

static bool is_direct(uintptr_t address) {
    return *shadow_tags(address) & DIRECT_TAGS;
}

static bool has(const struct spot *spot, enum mark mark, uintptr_t start, uintptr_t end) {
    return holder_has(spot->holder, mark, start - spot->base, end - spot->base);
}

// Puts `mark` on each run of `shortest` bytes with `tag` in a range, or on the first if the holder
// is not judged by ranges.
static void mark_runs(const struct spot *spot, uintptr_t start, uintptr_t end, enum mark mark) {
    uint8_t tag = mark == MARK_COPY ? TAG_COPY : TAG_SECRET;
    size_t shortest = mark == MARK_COPY ? SHORTEST_COPY : SHORTEST_DERIVED;
    uintptr_t run = start;
    for (uintptr_t at = start; at <= end; at++) {
        bool continues = at < end && *shadow_tags(at) & tag;
        if (at - run >= shortest && (!continues || !holder_is_variable(spot->holder))) {
            holder_mark(spot->holder, mark, run - spot->base, at - spot->base);
            if (!holder_is_variable(spot->holder))
                return;
        }
        if (continues)
            continue;
        while (at + 9 <= end && !*(const word *)shadow_tags(at + 1))
            at += 8;
        run = at + 1;
    }
}

static uintptr_t upper_bound(const struct spot *spot) {
    return spot->frame ? spot->frame->saved : spot->high;
}

static void mark_around(const struct spot *spot, uintptr_t start, uintptr_t end, enum mark mark) {
    if (has(spot, mark, start, end))
        return;
    // No run can reach further than the tagged bytes next to the range.
    uintptr_t lowest = greater(spot->low, start - SHORTEST_DERIVED);
    uintptr_t highest = lesser(upper_bound(spot), end + SHORTEST_DERIVED);
    while (start > lowest && is_direct(start - 1))
        start--;
    while (end < highest && is_direct(end))
        end++;
    if (mark == MARK_COPY || end - start >= SHORTEST_DERIVED)
        mark_runs(spot, start, lesser(end, highest), mark);
}

void marks_remember(const struct spot *spot, uintptr_t start, uintptr_t end) {
    if (spot->frame)
        spot->frame->lowest_secret = lesser(spot->frame->lowest_secret, start);
    if (spot->object) {
        spot->object->lowest_secret = lesser(spot->object->lowest_secret, start);
        spot->object->highest_secret = greater(spot->object->highest_secret, end);
    }
}

void marks_depends(const struct spot *spot, uintptr_t start, uintptr_t end) {
    marks_remember(spot, start, end);
    if (spot->holder)
        holder_mark(spot->holder, MARK_DEPENDENT, start - spot->base, end - spot->base);
}

void marks_gained(const struct spot *spot, uintptr_t start, uintptr_t end, uint8_t tags) {
    marks_depends(spot, start, end);
    if (!(tags & DIRECT_TAGS))
        return;
    pools_check_overrun(spot, start);
    if (!spot->holder)
        return;
    if (spot->frame)
        holder_mark(spot->holder, MARK_SPILLED, 0, 0);
    mark_around(spot, start, end, tags & TAG_COPY ? MARK_COPY : MARK_DERIVED);
}

void marks_kept(const struct spot *spot, uintptr_t start, uintptr_t end) {
    if (spot->holder)
        holder_mark(spot->holder, MARK_DEPENDENT_KEPT, start - spot->base, end - spot->base);
}

void marks_losing(const struct spot *spot, uintptr_t start, uintptr_t end) {
    if (spot->holder && (spot->holder->marks & (1 << MARK_COPY | 1 << MARK_DERIVED) ||
                         holder_is_variable(spot->holder)))
        mark_around(spot, start, end, MARK_KEPT);
}

// What adjoins the sent bytes may be the rest of the same output.
static void mark_others_kept(const struct spot *spot, uintptr_t start, uintptr_t end) {
    if (holder_is_variable(spot->holder) || has(spot, MARK_KEPT, 0, 0))
        return;
    uintptr_t low = spot->low, high = upper_bound(spot);
    if (spot->frame) {
        low = spot->frame->lowest_secret;
    } else if (spot->object) {
        low = greater(low, spot->object->lowest_secret);
        high = lesser(high, spot->object->highest_secret);
    } else {
        return;
    }
    while (start > low && is_direct(start - 1))
        start--;
    while (end < high && is_direct(end))
        end++;
    mark_runs(spot, low, start, MARK_KEPT);
    mark_runs(spot, end, high, MARK_KEPT);
}

void marks_sent(const struct spot *spot, uintptr_t start, uintptr_t end) {
    if (spot->holder && tags_union(start, end))
        holder_mark(spot->holder, MARK_DEPENDENT_SENT, start - spot->base, end - spot->base);
    bool counts = spot->holder && tags_union(start, end) & DIRECT_TAGS;
    if (counts && !has(spot, MARK_SENT, start, end)) {
        holder_mark(spot->holder, MARK_SENT, start - spot->base, end - spot->base);
        mark_others_kept(spot, start, end);
    } else if (counts && spot->high - spot->low <= 4 * PAGE + 4 * (end - start)) {
        mark_others_kept(spot, start, end);
    }
    const struct source *source = spot->object ? spot->object->source : NULL;
    if (!source || source->is_public || source->kind == SOURCE_ENVIRONMENT)
        tags_fill(start, end, 0);
}

static void mark_left(struct holder *holder, uintptr_t base, uintptr_t start, uintptr_t end) {
    // A variable's other bytes are judged apart from those that were sent.
    if (holder && !holder_is_variable(holder) && !(holder->marks >> MARK_DEPENDENT_KEPT & 1) &&
        tags_union(start, end))
        holder_mark(holder, MARK_DEPENDENT_KEPT, 0, 0);
    bool is_open = holder && (holder_is_variable(holder) ||
                              (holder->marks & (1 << MARK_COPY | 1 << MARK_DERIVED) &&
                               !(holder->marks & 1 << MARK_KEPT)));
    if (is_open)
        mark_runs(&(struct spot){.holder = holder, .base = base}, start, end, MARK_KEPT);
}

// Tags that were left in a frame would make the next one there look as if it held a secret.
void marks_release_frame(struct activation *frame) {
    if (frame->lowest_secret < frame->saved)
        mark_left(holder_of_frame(frame), 0, frame->lowest_secret, frame->saved);
    tags_fill(frame->lowest_secret, frame->slot, 0);
    frame->lowest_secret = frame->saved = frame->slot;
}

void marks_release_object(struct object *object, uintptr_t start, uintptr_t end) {
    start = greater(greater(start, object->start), object->lowest_secret);
    end = lesser(lesser(end, object->end), object->highest_secret);
    if (start >= end)
        return;
    mark_left(object->holder, object->base, start, end);
    tags_fill(start, end, 0);
}

static void finish_object(struct object *object, void *unused) {
    (void)unused;
    mark_left(object->holder, object->base, greater(object->start, object->lowest_secret),
              lesser(object->end, object->highest_secret));
}

void marks_finish(void) {
    layout_each(finish_object, NULL);
    for (struct task *task = tasks; task; task = task->next)
        for (struct activation *frame = task->stack; task->code && frame <= task->top; frame++)
            mark_left(holder_of_frame(frame), 0, frame->lowest_secret, frame->saved);
}
