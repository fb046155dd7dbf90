#include "memory.h"

#include "../leaks/follow.h"
#include "../leaks/judge.h"
#include "../observer.h"
#include "../shadow.h"
#include "../special.h"
#include "../words.h"
#include "facts.h"
#include "files.h"
#include "loans.h"
#include "marks.h"
#include "pools.h"
#include "values.h"

// Six registers may be saved, and xsave needs this much for AVX-512's.
enum { SAVED_REGISTERS = 6 * 8, SAVED_VECTORS = 2432, SHORTEST_VECTOR = 16, LARGEST_ENTRY = 4 };

static const uint64_t constant;

// A function's work in its own frame is no touch, and neither is the C library's in its own.
static bool is_local(const struct task *task, const struct spot *spot) {
    const struct activation *frame = spot->frame;
    return spot->task == task && (frame == task->top || (!frame->place && !task->visit->is_own &&
                                                         frame->context == task->top->context));
}

static bool is_worth_reporting(const struct task *task, const struct object *object) {
    if (!object || object->is_read_only)
        return false;
    // Libraries look after their own variables.
    return !object->image || object->source || task->visit->is_own ||
           config.images[object->image].role == ROLE_PROGRAM;
}

// Narrows the spot to what this touch is known to cover.
static void touch_spot(struct task *task, struct instruction *at, struct spot *spot,
                       uintptr_t start, uintptr_t end) {
    if (task->in_allocator ||
        (spot->frame ? is_local(task, spot) : !is_worth_reporting(task, spot->object)))
        return;
    if (spot->frame && spot->task == task)
        stack_note_reach(task, spot->frame);
    uint32_t touch = stack_touch(task, at);
    if (!spot->holder || !touch)
        return;
    if (spot->object)
        source_was_read(spot->object->source);
    uint64_t low = start - spot->base, high = end - spot->base;
    holder_touch(spot->holder, touch, &low, &high);
    if (holder_is_variable(spot->holder)) {
        spot->low = low + spot->base > spot->low ? low + spot->base : spot->low;
        spot->high = high + spot->base < spot->high ? high + spot->base : spot->high;
    }
}

void memory_touch(struct task *task, struct instruction *at, uintptr_t address, size_t size,
                  bool stores) {
    struct spot spot;
    uintptr_t end = address + size;
    if (settings.checks_leaks)
        return;
    EACH_SPOT(task, spot, start, stop, address, end) {
        if (spot.object && spot.object->pool)
            pools_check_access(task, spot.object, address, end, stores);
        // What a touch narrows must not end this spot early.
        struct spot lent = spot;
        if (!task->in_allocator)
            loans_touch(task, &lent, start, stop);
        touch_spot(task, at, &spot, start, stop);
        // A length that runs on into nothing is no buffer's.
        if (!spot.object && !spot.frame && size > VECTOR_SIZE)
            break;
    }
}

// String functions read whole vectors, before a string's start and far past its end. So only the
// strings that they were given count as touched.
static void touch_strings(struct task *task, const struct access *access, uintptr_t address) {
    for (int i = 0; i < 2; i++) {
        uintptr_t string = task->top->strings[i];
        if (string && (i == 0 || string - address < access->size)) {
            task->top->strings[i] = 0;
            memory_touch(task, access->at, string, 1, false);
        }
    }
}

static void remember(struct memo *memo, const struct spot *spot, const struct access *access,
                     uintptr_t address) {
    uintptr_t low = address & ~(REGION_SIZE - 1), high = low + REGION_SIZE;
    low = spot->low > low ? spot->low : low;
    high = spot->high < high ? spot->high : high;
    memo->low = low;
    memo->span = high - low >= access->size ? high - low - access->size + 1 : 0;
    memo->guard = spot->guard;
    memo->expected = spot->expected;
    memo->holder = spot->holder;
    memo->not_rewritten =
        spot->holder && !(spot->holder->marks >> MARK_DEPENDENT_KEPT & 1) ? UINT64_MAX : 0;
    // Outside files, a tagged pointer is mostly the sum of a pointer and a length. There only a
    // single byte counts as an index, and only for entries that are too small to be pointers.
    bool is_table = spot->object && spot->object->image;
    memo->plain_index = is_table ? 0 : access->size <= LARGEST_ENTRY ? ~0xffULL : UINT64_MAX;
}

uint8_t *memory_missed(struct task *task, const struct access *access, uintptr_t address,
                       struct memo *memo) {
    uint8_t *tags = shadow_tags(address);
    memo->to_tags = (uintptr_t)tags - address;
    if (task->code->searches && access->size >= SHORTEST_VECTOR && !access->stores &&
        (access->at->role == ROLE_SYSTEM || task->top->is_picked)) {
        touch_strings(task, access, address);
        return tags;
    }
    struct spot spot = {.high = UINTPTR_MAX, .guard = &constant};
    uintptr_t end = address + access->size;
    if (!task->in_allocator && !task->code->is_stub) {
        layout_find(task, address, &spot);
        if (end > spot.high || (spot.object && spot.object->pool))
            memory_touch(task, access->at, address, access->size, !access->loads);
        bool is_known = spot.object && spot.holder && spot.holder == memo->holder &&
                        !holder_is_variable(spot.holder);
        end = end < spot.high ? end : spot.high;
        if (!is_known)
            touch_spot(task, access->at, &spot, address, end);
        loans_touch(task, &spot, address, end);
    }
    remember(memo, &spot, access, address);
    return tags;
}

static void note_worker(const struct task *task, const struct instruction *at) {
    if (!settings.checks_leaks && task->visit->is_own && !notes[at->id].is_worker) {
        notes[at->id].is_worker = true;
        FACT(FACT_WORKER, place_of(at));
    }
}

void memory_found_worker(struct task *task, const struct access *access, struct memo *memo) {
    memo->not_a_worker = 0;
    note_worker(task, access->at);
}

// A variable that an option names is secret or public whatever is stored there.
static const struct source *fixing_source(const struct spot *spot) {
    const struct source *source = spot->object ? spot->object->source : NULL;
    return source && (source->is_public || source->kind != SOURCE_ENVIRONMENT) ? source : NULL;
}

// A stream's buffer counts for what the kernel puts there, and not for what is on its way out.
static void excuse_store(const struct task *task, struct spot *spot) {
    if (task->in_allocator || (spot->object && spot->object->is_stream_buffer))
        spot->holder = NULL;
}

void memory_rewritten(struct task *task, const struct access *access, uintptr_t address,
                      struct memo *memo) {
    struct spot spot;
    layout_find(task, address, &spot);
    excuse_store(task, &spot);
    memo->not_rewritten = 0;
    // The instruction is not watched again until it leaves its memo's range.
    bool is_known = address - memo->low < memo->span;
    marks_kept(&spot, is_known ? memo->low : address,
               (is_known ? memo->low + memo->span - 1 : address) + access->size);
}

static void retag(const struct spot *spot, uintptr_t start, uintptr_t end, uint64_t tags) {
    const struct source *source = fixing_source(spot);
    if (source)
        tags = source->is_public ? 0 : COPY_TAGS * EACH_BYTE;
    uint8_t *shadow = shadow_tags(start);
    tags = low_bytes(tags, end - start);
    uint64_t old = low_bytes(*(word *)shadow, end - start);
    if (old && !tags)
        marks_kept(spot, start, end);
    if (old & ~tags & TAG_SECRET * EACH_BYTE)
        marks_losing(spot, start, end);
    set_low_bytes(shadow, end - start, tags);
    if (tags && (source || (old ^ tags) & DIRECT_TAGS * EACH_BYTE))
        marks_gained(spot, start, end, fold(tags));
    else if (tags)
        marks_depends(spot, start, end);
}

void memory_retag(struct task *task, const struct access *access, uintptr_t address, size_t size,
                  uint64_t tags) {
    struct activation *top = task->top;
    if (access->saves_register && top->slot - address <= SAVED_REGISTERS) {
        if (low_bytes(*(word *)shadow_tags(address) ^ tags, size) & DIRECT_TAGS * EACH_BYTE)
            top->saved = address < top->saved ? address : top->saved;
        set_low_bytes(shadow_tags(address), size, tags);
        top->lowest_secret = address < top->lowest_secret ? address : top->lowest_secret;
        return;
    }
    struct spot spot;
    uintptr_t end = address + size;
    EACH_SPOT(task, spot, start, stop, address, end) {
        excuse_store(task, &spot);
        if (access->at->role == ROLE_PROGRAM && *shadow_tags(start))
            marks_kept(&spot, start, stop);
        retag(&spot, start, stop, tags >> 8 * (start - address));
    }
}

static void fill(struct task *task, uintptr_t address, size_t size, uint8_t tags, bool is_store) {
    struct spot spot;
    uintptr_t end = address + size;
    uint8_t old = tags & DIRECT_TAGS ? 0 : tags_union(address, end);
    if (!tags && !old)
        return;
    EACH_SPOT(task, spot, start, stop, address, end) {
        if (fixing_source(&spot))
            continue;
        if (is_store)
            excuse_store(task, &spot);
        if (old && !tags)
            marks_kept(&spot, start, stop);
        if (old & DIRECT_TAGS)
            marks_losing(&spot, start, stop);
        tags_fill(start, stop, tags);
        if (tags)
            marks_gained(&spot, start, stop, tags);
    }
}

void memory_fill(struct task *task, uintptr_t address, size_t size, uint8_t tags) {
    fill(task, address, size, tags, false);
}

void memory_declassify(struct task *task, uintptr_t address, size_t size) {
    struct spot spot;
    uintptr_t end = address + size;
    if (!tags_union(address, end))
        return;
    judge_declassified(address, end);
    EACH_SPOT(task, spot, start, stop, address, end) {
        marks_sent(&spot, start, stop);
    }
}

void memory_send(struct task *task, uint32_t touch, uintptr_t address, size_t size, int file) {
    uint8_t tags = tags_union(address, address + size);
    if (!tags)
        return;
    const struct source *source = files_source(file);
    if (tags & DIRECT_TAGS && (!source || !source->is_public)) {
        uint64_t words[3 + TOUCH_DEPTH] = {files_destination(file), tags & TAG_COPY};
        for (size_t i = 0; i < size; i++)
            words[2] += (*shadow_tags(address + i) & DIRECT_TAGS) != 0;
        fact_send(FACT_OUTLET, words, 3 + context_places(touch, words + 3));
    }
    memory_declassify(task, address, size);
}

void observer_load(struct thread *thread, struct instruction *at, uintptr_t address, size_t size) {
    struct task *task = (struct task *)thread;
    memory_touch(task, at, address, size, false);
    if (tags_union(address, address + size) & DIRECT_TAGS)
        note_worker(task, at);
}

static void note_stored(struct task *task, struct instruction *at, uintptr_t address, size_t size) {
    if (settings.checks_leaks)
        follow_range(task, at, address, size);
    else
        values_range_stored(address, address + size);
}

void observer_fill(struct thread *thread, struct instruction *at, uintptr_t address, size_t size,
                   uint8_t tags) {
    struct task *task = (struct task *)thread;
    memory_touch(task, at, address, size, true);
    fill(task, address, size, tags, true);
    note_stored(task, at, address, size);
    if (tags & DIRECT_TAGS)
        note_worker(task, at);
}

void observer_copy(struct thread *thread, struct instruction *at, uintptr_t to, uintptr_t from,
                   size_t size) {
    struct task *task = (struct task *)thread;
    memory_touch(task, at, from, size, false);
    memory_touch(task, at, to, size, true);
    note_stored(task, at, to, size);
    uint8_t all = tags_union(from, from + size);
    if (!all) {
        fill(task, to, size, 0, true);
        return;
    }
    if (all & DIRECT_TAGS)
        note_worker(task, at);
    for (size_t done = 0, run; done < size; done += run) {
        uint8_t tags = *shadow_tags(from + done);
        for (run = 1; done + run < size && *shadow_tags(from + done + run) == tags;)
            run++;
        fill(task, to + done, run, tags, true);
    }
}

void observer_saved_vectors(struct thread *thread, const struct flow *flow, uintptr_t area) {
    struct task *task = (struct task *)thread;
    if (settings.checks_leaks && flow->kind == FLOW_SAVE_VECTORS)
        follow_range(task, flow->at, area, special_saved_size(flow));
    struct spot spot;
    layout_find(task, area, &spot);
    marks_remember(&spot, area, area + SAVED_VECTORS);
}
