#include "holders.h"

#include "facts.h"

#include <string.h>

// One instruction that touches more separate places than this walks an array.
enum { MOST_TOUCHED_RANGES = 32, MOST_MARKED_RANGES = 4096 };

static struct map holders;
static struct map touches;
static struct ranges *waiting;

void holder_append(const struct holder *holder, uint64_t low, uint64_t high) {
    fact_word(holder->kind);
    for (unsigned i = 0; i < holder->word_count; i++)
        fact_word(holder->words[i]);
    if (holder_is_variable(holder)) {
        fact_word(low);
        fact_word(high);
    }
}

struct holder *holder_find(enum holder_kind kind, const uint64_t *words, unsigned count) {
    uint64_t hash = hash_step(0, kind);
    for (unsigned i = 0; i < count; i++)
        hash = hash_step(hash, words[i]);
    uint64_t *found = map_at(&holders, hash);
    if (*found)
        return (struct holder *)*found;
    struct holder *holder = store_take(sizeof *holder + count * sizeof *words);
    *holder = (struct holder){.id = holders.used, .kind = kind, .word_count = count};
    for (unsigned i = 0; i < count; i++)
        holder->words[i] = words[i];
    if (kind == HOLDER_GLOBAL || kind == HOLDER_THREAD_LOCAL || kind == HOLDER_LENT_FRAME) {
        holder->marked = store_take(MARK_COUNT * sizeof *holder->marked);
        for (enum mark mark = 0; mark < MARK_COUNT; mark++)
            holder->marked[mark] = (struct ranges){.holder = holder, .mark = mark};
    } else if (kind <= HOLDER_STREAM) {
        FACT(FACT_HELD, 0);
        holder_append(holder, 0, 0);
    }
    *found = (uintptr_t)holder;
    return holder;
}

struct holder *holder_of_chain(const struct task *task, enum holder_kind kind,
                               const uint64_t *words, unsigned count) {
    uint64_t all[2 + CHAIN_DEPTH];
    for (unsigned i = 0; i < count; i++)
        all[i] = words[i];
    unsigned calls = stack_chain(task, all + count);
    return calls ? holder_find(kind, all, count + calls) : HOLDER(HOLDER_OTHER, OTHER_SYSTEM);
}

struct holder *holder_of_frame(const struct activation *frame) {
    if (!frame->place)
        return frame->in_model ? NULL : holder_find(HOLDER_SYSTEM_FRAME, NULL, 0);
    struct holder **holder = &notes[frame->place->id].frame;
    if (!*holder)
        *holder = HOLDER(HOLDER_FRAME, place_of(frame->place));
    return *holder;
}

// The first range that ends at or after `offset`.
static struct item *search(const struct ranges *ranges, uint64_t offset) {
    unsigned low = 0, high = ranges->count;
    while (low < high) {
        unsigned middle = (low + high) / 2;
        if (ranges->items[middle].high < offset)
            low = middle + 1;
        else
            high = middle;
    }
    return ranges->items + low;
}

static struct item *covering(const struct ranges *ranges, uint64_t low, uint64_t high) {
    struct item *item = search(ranges, high);
    return item < ranges->items + ranges->count && item->low <= low ? item : NULL;
}

static void close_gaps(struct ranges *ranges, uint64_t widest) {
    struct item *last = ranges->items;
    for (struct item *item = last + 1; item < ranges->items + ranges->count; item++) {
        if (item->low > last->high + widest) {
            *++last = *item;
            continue;
        }
        last->high = item->high > last->high ? item->high : last->high;
        last->is_new = true;
    }
    ranges->count = last - ranges->items + 1;
}

static uint64_t narrowest_gap(const struct ranges *ranges) {
    uint64_t narrowest = UINT64_MAX;
    for (unsigned i = 1; i < ranges->count; i++)
        if (ranges->items[i].low - ranges->items[i - 1].high < narrowest)
            narrowest = ranges->items[i].low - ranges->items[i - 1].high;
    return narrowest;
}

static void add_range(struct ranges *ranges, uint64_t low, uint64_t high) {
    if (ranges->count == ranges->capacity) {
        const struct item *old = ranges->items;
        ranges->capacity = 2 * ranges->capacity + 1;
        ranges->items = store_take(ranges->capacity * sizeof *old);
        if (old)
            memcpy(ranges->items, old, ranges->count * sizeof *old);
    }
    struct item *item = ranges->items + ranges->count++;
    for (; item > ranges->items && item[-1].low > low; item--)
        *item = item[-1];
    *item = (struct item){low, high, true};
    close_gaps(ranges, 0);
    if (ranges->count > (ranges->touch ? MOST_TOUCHED_RANGES : MOST_MARKED_RANGES))
        close_gaps(ranges, 2 * narrowest_gap(ranges));
    if (!ranges->is_waiting) {
        ranges->is_waiting = true;
        ranges->next_waiting = waiting;
        waiting = ranges;
    }
}

bool holder_has(const struct holder *holder, enum mark mark, uint64_t low, uint64_t high) {
    if (holder_is_variable(holder))
        return covering(&holder->marked[mark], low, high);
    return holder->marks >> mark & 1;
}

static void send_mark(const struct holder *holder, enum mark mark, uint64_t low, uint64_t high) {
    FACT(FACT_HELD, 1U << mark);
    holder_append(holder, low, high);
}

void holder_mark(struct holder *holder, enum mark mark, uint64_t low, uint64_t high) {
    if (holder_has(holder, mark, low, high))
        return;
    if (holder_is_variable(holder)) {
        add_range(&holder->marked[mark], low, high);
    } else {
        holder->marks |= 1U << mark;
        send_mark(holder, mark, 0, 0);
    }
}

static void cover(struct ranges *ranges, uint64_t *low, uint64_t *high) {
    if (!covering(ranges, *low, *high))
        add_range(ranges, *low, *high);
    const struct item *item = search(ranges, *high);
    *low = item->low;
    *high = item->high;
}

void holder_cover(struct holder *holder, enum mark mark, uint64_t *low, uint64_t *high) {
    cover(&holder->marked[mark], low, high);
}

static void send_touch(const struct holder *holder, uint32_t touch, uint64_t low, uint64_t high) {
    uint64_t words[1 + TOUCH_DEPTH];
    words[0] = context_places(touch, words + 1);
    fact_send(FACT_TOUCH, words, 1 + words[0]);
    holder_append(holder, low, high);
}

void holder_touch(struct holder *holder, uint32_t touch, uint64_t *low, uint64_t *high) {
    uint64_t *found = map_at(&touches, (uint64_t)holder->id << 32 | touch);
    if (!holder_is_variable(holder)) {
        if (!*found)
            send_touch(holder, touch, 0, 0);
        *found = true;
        return;
    }
    if (!*found)
        *found = (uintptr_t)store_take(sizeof(struct ranges));
    struct ranges *ranges = (struct ranges *)*found;
    ranges->holder = holder;
    ranges->touch = touch;
    cover(ranges, low, high);
}

void holders_flush(void) {
    for (; waiting; waiting = waiting->next_waiting) {
        waiting->is_waiting = false;
        for (struct item *item = waiting->items; item < waiting->items + waiting->count; item++) {
            if (item->is_new && waiting->touch)
                send_touch(waiting->holder, waiting->touch, item->low, item->high);
            else if (item->is_new)
                send_mark(waiting->holder, waiting->mark, item->low, item->high);
            item->is_new = false;
        }
    }
}
