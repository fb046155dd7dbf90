// Each level is a treap. The shadow's owners remember which small object an address was found in.
#include "layout.h"

#include "../shadow.h"
#include "facts.h"
#include "marks.h"

enum { MOST_OBJECTS = 1 << 27, LARGEST_HINTED = 4096, RECENT = 64, PAGE_BITS = 12 };

static struct object *objects;
static uint32_t object_count = 1;
static struct object *spare;
static struct object *roots[LEVEL_COUNT];
uint64_t layout_serial;
static uint64_t unowned_serial;
static struct spot recent[RECENT];

void layout_start(void) {
    objects = store_reserve(MOST_OBJECTS * sizeof *objects);
}

static uint64_t priority(const struct object *object) {
    return hash_step(hash_step(0, object->id), 0);
}

static void insert(struct object **link, struct object *object) {
    while (*link && priority(*link) > priority(object))
        link = object->start < (*link)->start ? &(*link)->left : &(*link)->right;
    struct object **left = &object->left, **right = &object->right;
    for (struct object *rest = *link; rest;) {
        if (rest->start < object->start) {
            *left = rest;
            left = &rest->right;
            rest = *left;
        } else {
            *right = rest;
            right = &rest->left;
            rest = *right;
        }
    }
    *left = *right = NULL;
    *link = object;
}

static void discard(struct object *object) {
    struct object **link = &roots[object->level];
    while (*link != object)
        link = object->start < (*link)->start ? &(*link)->left : &(*link)->right;
    struct object *left = object->left, *right = object->right;
    while (left && right) {
        if (priority(left) > priority(right)) {
            *link = left;
            link = &left->right;
            left = *link;
        } else {
            *link = right;
            link = &right->left;
            right = *link;
        }
    }
    *link = left ? left : right;
    object->serial = object->start = object->end = 0;
    object->left = spare;
    spare = object;
}

// The first object that ends after an address. Raises `*low` to the end of the one before.
static struct object *first_after(enum level level, uintptr_t address, uintptr_t *low) {
    struct object *found = NULL;
    for (struct object *object = roots[level]; object;) {
        if (object->end > address) {
            found = object;
            object = object->start > address ? object->left : NULL;
        } else {
            *low = object->end > *low ? object->end : *low;
            object = object->right;
        }
    }
    return found;
}

static struct object *first_within(enum level level, uintptr_t start, uintptr_t end) {
    uintptr_t ignored = 0;
    struct object *object = first_after(level, start, &ignored);
    return object && object->start < end ? object : NULL;
}

struct object *layout_object(enum level level, uintptr_t address) {
    return first_within(level, address, address + 1);
}

static struct object *place(const struct object *model) {
    if (!spare && object_count == MOST_OBJECTS)
        fail("too many live objects");
    struct object *object = spare ? spare : &objects[object_count++];
    spare = spare ? spare->left : NULL;
    *object = *model;
    object->id = object - objects;
    object->serial = ++layout_serial;
    insert(&roots[object->level], object);
    return object;
}

// A part of a mapping may be unmapped.
static void remove_part(struct object *object, uintptr_t start, uintptr_t end) {
    struct object before = *object, after = *object;
    bool splits = object->level == LEVEL_MAPPING;
    before.end = start;
    after.start = end;
    marks_release_object(object, splits ? start : object->start, splits ? end : object->end);
    discard(object);
    if (splits && before.start < before.end)
        place(&before);
    if (splits && after.start < after.end)
        place(&after);
}

void layout_remove(enum level level, uintptr_t start, uintptr_t end) {
    for (int inner = LEVEL_COUNT - 1; inner >= (int)level; inner--)
        for (struct object *object; (object = first_within(inner, start, end));)
            remove_part(object, start, end);
}

void layout_move_away(struct object *object) {
    layout_remove(object->level + 1, object->start, object->end);
    discard(object);
}

struct object *layout_add(enum level level, struct object object) {
    layout_remove(level, object.start, object.end);
    struct object *outer = NULL;
    for (int around = (int)level - 1; around >= 0 && !outer; around--)
        outer = layout_object(around, object.start);
    *(outer ? &outer->serial : &unowned_serial) = ++layout_serial;
    if (outer)
        outer->has_inner = true;
    object.level = level;
    object.lowest_secret = UINTPTR_MAX;
    object.highest_secret = 0;
    object.has_inner = false;
    return place(&object);
}

void layout_each(void (*visit)(struct object *object, void *data), void *data) {
    for (uint32_t id = 1; id < object_count; id++)
        if (objects[id].serial)
            visit(&objects[id], data);
}

static void describe(struct object *object, uintptr_t low, uintptr_t high, struct spot *spot) {
    *spot = (struct spot){.low = object->start > low ? object->start : low,
                          .high = object->end < high ? object->end : high,
                          .holder = object->holder,
                          .base = object->base,
                          .object = object,
                          .guard = &object->serial,
                          .expected = object->serial};
}

static void search_levels(uintptr_t address, struct spot *spot) {
    uintptr_t low = 0, high = UINTPTR_MAX;
    for (int level = LEVEL_COUNT - 1; level >= 0; level--) {
        struct object *object = first_after(level, address, &low);
        if (object && object->start <= address) {
            describe(object, low, high, spot);
            return;
        }
        high = object && object->start < high ? object->start : high;
    }
    *spot = (struct spot){.low = low,
                          .high = high,
                          .holder = HOLDER(HOLDER_OTHER, OTHER_UNKNOWN),
                          .guard = &unowned_serial,
                          .expected = unowned_serial};
}

static bool find_frame(struct task *task, uintptr_t address, struct spot *spot) {
    spot->frame = stack_find(task, address, &spot->low, &spot->high);
    if (!spot->frame)
        return false;
    spot->holder = holder_of_frame(spot->frame);
    spot->base = 0;
    spot->object = NULL;
    spot->task = task;
    spot->guard = &task->path;
    spot->expected = task->path;
    return true;
}

// A stack lies in a mapping or in no object, and is not to be mistaken for the rest of that.
static bool find_other_frame(const struct task *task, uintptr_t address, struct spot *spot) {
    struct spot frame;
    for (struct task *other = tasks; other; other = other->next) {
        if (!other->code)
            continue;
        if (other != task && find_frame(other, address, &frame)) {
            *spot = frame;
            return true;
        }
        uintptr_t top = other->stack->slot;
        if (top >= spot->low && top < spot->high && top > address && top - address < REGION_SIZE) {
            spot->high = address + 1;
            spot->low = address;
        } else if (top >= spot->low && top < address) {
            spot->low = top + 1;
        }
    }
    return false;
}

void layout_find(struct task *task, uintptr_t address, struct spot *spot) {
    if (find_frame(task, address, spot))
        return;
    struct spot *cached = &recent[(address >> PAGE_BITS) % RECENT];
    if (address >= cached->low && address < cached->high && *cached->guard == cached->expected) {
        *spot = *cached;
        return;
    }
    uint32_t *hint = shadow_owner(address);
    struct object *hinted = &objects[*hint];
    if (address >= hinted->start && address < hinted->end && !hinted->has_inner) {
        describe(hinted, 0, UINTPTR_MAX, spot);
        return;
    }
    search_levels(address, spot);
    const struct object *object = spot->object;
    if (!object || (object->level == LEVEL_MAPPING && !object->image)) {
        if (find_other_frame(task, address, spot) || spot->high - spot->low == 1)
            return;
    } else if (object->end - object->start <= LARGEST_HINTED) {
        *hint = object->id;
    }
    *cached = *spot;
}
