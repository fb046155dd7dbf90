// What lies where in the address space.
#pragma once

#include "holders.h"
#include "settings.h"

// An object hides those on earlier levels.
enum level { LEVEL_MAPPING, LEVEL_BLOCK, LEVEL_VARIABLE, LEVEL_PIECE, LEVEL_COUNT };

struct object {
    uintptr_t start;
    uintptr_t end;
    struct holder *holder; // NULL for memory that never counts, such as an output stream's buffer.
    uintptr_t base;        // A variable's offsets count from here.
    struct source *source; // Touching it reads this. If it is a variable, it also fixes the tags.
    unsigned image;        // That it is part of, or 0.
    bool is_read_only;
    bool is_stream_buffer;
    bool is_shared; // A mapping whose contents a file or another process gets.
    bool made_in_sandbox;
    const struct hook *pool; // That handed it out.
    uint64_t read_in_call;   // The latest call of its allocator that read it.
    bool is_stale; // A piece that held data when it was handed out, and is still unwritten.

    uint64_t serial; // Changes when it ends, or another object is put inside.
    uintptr_t lowest_secret;
    uintptr_t highest_secret;
    uint8_t level;
    bool has_inner;
    uint32_t id;
    struct object *left;
    struct object *right;
};

// The memory around an address that belongs to one holder, for as long as `*guard` is `expected`.
struct spot {
    uintptr_t low;
    uintptr_t high;
    struct holder *holder;
    uintptr_t base;
    struct object *object;
    struct activation *frame;
    struct task *task; // That has the frame.
    const uint64_t *guard;
    uint64_t expected;
};

// Counts the changes.
extern uint64_t layout_serial;

void layout_start(void);
// Ends what lay there on this level and inside. The fields from `serial` on need not be set.
struct object *layout_add(enum level level, struct object object);
void layout_remove(enum level level, uintptr_t start, uintptr_t end);
// The same for one object, but its contents live on elsewhere.
void layout_move_away(struct object *object);
struct object *layout_object(enum level level, uintptr_t address);
void layout_each(void (*visit)(struct object *object, void *data), void *data);

void layout_find(struct task *task, uintptr_t address, struct spot *spot);

// Visits the spots of a range. The spot's part of it is `at` to `stop`.
#define EACH_SPOT(task, spot, at, stop, start, end)                                                \
    for (uintptr_t(at) = (start), (stop) = 0;                                                      \
         (at) < (end) &&                                                                           \
         (layout_find(task, at, &(spot)), (stop) = (spot).high < (end) ? (spot).high : (end));     \
         (at) = (stop))
