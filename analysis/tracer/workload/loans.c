#include "loans.h"

#include "facts.h"

// As in `runtime/sandbox/tables.h`.
enum { FIELDS = 32, WINDOW = 8 * FIELDS };
enum { WAY_POINTS_TO_STACK, WAY_FOLLOWED, WAY_FIRST_FIELD };

// A touch this far behind a pointer into a frame still belongs to the same structure.
enum { LARGEST_STRUCTURE = 1024 };

// Offsets in a frame count from this far below its caller's stack pointer.
#define FRAME_BASE ((uintptr_t)1 << 32)

// The newest call into the sandbox, as it was on entry.
struct handed {
    struct instruction *entry;
    uintptr_t arguments[ARGUMENTS];
    uintptr_t fields[ARGUMENTS][FIELDS];
    uint32_t loaded[ARGUMENTS]; // Only a field that was loaded can have been followed.
};

// Changes whenever a touch of the same memory could tell something new.
static uint64_t epoch;
static struct map sent;

static bool is_new(uint64_t first, uint64_t second) {
    uint64_t *was_sent = map_at(&sent, hash_step(hash_step(0, first), second));
    return !(*was_sent)++;
}

static void send_way(const struct handed *handed, unsigned argument, unsigned way) {
    if (is_new((uintptr_t)handed->entry, argument << 8 | way))
        FACT(FACT_WAY, place_of(handed->entry), argument, way);
}

void loans_cross(struct task *task, const struct instruction *first) {
    struct activation *top = task->top;
    enum side side = settings.images[first->image].side;
    bool was_inside = top->in_sandbox;
    // Only the libraries with gates can call back.
    if (side == SIDE_SANDBOXED)
        top->in_sandbox = true;
    else if (side == SIDE_PROGRAM && first->role != ROLE_SYSTEM && task->code &&
             settings.images[task->code->last->image].side == SIDE_SANDBOXED)
        top->in_sandbox = false;
    if (was_inside != top->in_sandbox) {
        epoch++;
        stack_settle(task);
    }
}

void loans_enter(struct task *task, struct instruction *entry, const uint64_t *arguments,
                 unsigned taken) {
    if (task->top->in_sandbox)
        return;
    if (!task->handed)
        task->handed = store_take(sizeof *task->handed);
    struct handed *handed = task->handed;
    handed->entry = entry;
    for (unsigned i = 0; i < ARGUMENTS; i++) {
        uintptr_t pointer = taken >> i & 1 ? arguments[i] : 0, low, high;
        size_t size = 0;
        if (pointer >= WINDOW)
            dr_safe_read((void *)pointer, WINDOW, handed->fields[i], &size);
        handed->arguments[i] = size ? pointer : 0;
        handed->loaded[i] = 0;
        if (stack_find(task, pointer, &low, &high))
            send_way(handed, i, WAY_POINTS_TO_STACK);
    }
}

static void narrow(struct spot *spot, uintptr_t edge, uintptr_t address) {
    if (edge <= address && edge > spot->low)
        spot->low = edge;
    else if (edge > address && edge < spot->high)
        spot->high = edge;
}

static void note_loaded(struct handed *handed, struct spot *spot, uintptr_t start, uintptr_t end) {
    for (unsigned i = 0; i < ARGUMENTS; i++) {
        uintptr_t base = handed->arguments[i];
        if (!base)
            continue;
        narrow(spot, base, start);
        narrow(spot, base + WINDOW, start);
        for (unsigned field = 0; field < FIELDS && start < base + WINDOW && end > base; field++) {
            uintptr_t at = base + 8UL * field;
            narrow(spot, at, start);
            if (at < start || at + 8 > end || handed->loaded[i] >> field & 1)
                continue;
            handed->loaded[i] |= 1U << field;
            epoch++;
        }
    }
}

// Visits each pointer that the library has got, with the way by which it did.
#define EACH_POINTER(handed, i, way, pointer)                                                      \
    for (unsigned(i) = 0; (i) < ARGUMENTS; (i)++)                                                  \
        for (uint64_t ways = (uint64_t)(handed)->loaded[i] << 1 | 1, (way), (pointer);             \
             ways &&                                                                               \
             ((way) = WAY_FOLLOWED + __builtin_ctzl(ways),                                         \
             (pointer) = (way) == WAY_FOLLOWED ? (handed)->arguments[i]                            \
                                               : (handed)->fields[i][(way)-WAY_FIRST_FIELD],       \
             true);                                                                                \
             ways &= ways - 1)

// Returns the nearest pointer below the address in the same memory, which counts as followed, or 0.
static uintptr_t follow(struct handed *handed, struct spot *spot, uintptr_t address,
                        uintptr_t lowest) {
    uintptr_t nearest = 0;
    EACH_POINTER(handed, i, way, pointer) {
        narrow(spot, pointer, address);
        if (pointer && pointer >= lowest && pointer <= address && pointer > nearest)
            nearest = pointer;
    }
    EACH_POINTER(handed, i, way, pointer) {
        if (nearest && pointer == nearest)
            send_way(handed, i, way);
    }
    return nearest;
}

static void lend_object(const struct task *task, uintptr_t address, bool holds_frame) {
    const struct object *object = layout_object(LEVEL_BLOCK, address);
    object = object ? object : layout_object(LEVEL_MAPPING, address);
    if (!object || !object->holder || object->made_in_sandbox ||
        (object->holder->kind != HOLDER_HEAP && object->holder->kind != HOLDER_MAPPING))
        return;
    // A coroutine's stack is an object like any other, and a thread's is not.
    bool is_threads =
        holds_frame && task->stack->slot - object->start < object->end - object->start;
    if (!is_threads && is_new(0, object->holder->id)) {
        fact_begin(FACT_LENT);
        holder_append(object->holder, 0, 0);
    }
}

static void lend_frame(struct task *task, struct spot *spot, uintptr_t start, uintptr_t end) {
    uintptr_t base = spot->frame->slot + 8 - FRAME_BASE;
    uint64_t low = start - base, high = end - base;
    struct holder *holder = HOLDER(HOLDER_LENT_FRAME, place_of(spot->frame->place));
    holder_cover(holder, MARK_COPY, &low, &high);
    narrow(spot, low + base, end - 1);
    narrow(spot, high + base, end - 1);
    lend_object(spot->task, start, true);
    if (spot->task != task && is_new(1, holder->id))
        FACT(FACT_SHARED_FRAME, place_of(spot->frame->place));
}

static bool is_programs(const struct spot *spot) {
    if (spot->frame)
        return !spot->frame->in_sandbox && spot->frame->place;
    const struct object *object = spot->object;
    return object && !object->made_in_sandbox &&
           (!object->image || (settings.images[object->image].side == SIDE_PROGRAM &&
                               config.images[object->image].role != ROLE_SYSTEM));
}

void loans_touch(struct task *task, struct spot *spot, uintptr_t start, uintptr_t end) {
    if (!task->top->in_sandbox || !is_programs(spot))
        return;
    uintptr_t lowest = spot->frame ? spot->low : spot->object->start, pointer = 0;
    if (spot->frame && start - lowest > LARGEST_STRUCTURE)
        lowest = start - LARGEST_STRUCTURE;
    if (task->handed) {
        note_loaded(task->handed, spot, start, end);
        pointer = follow(task->handed, spot, start, lowest);
    }
    if (spot->frame)
        lend_frame(task, spot, pointer ? pointer : start, end);
    else
        lend_object(task, start, false);
    spot->guard = &epoch;
    spot->expected = epoch;
}
