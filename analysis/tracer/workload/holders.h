// Kinds of memory, as in `Holder` in `analysis/src/profile/workload.rs`, and who touched them.
#pragma once

#include "stack.h"

// A holder is sent as its kind and these words.
enum holder_kind {
    HOLDER_HEAP,    // Whether the C library asked for it, and a chain.
    HOLDER_POOL,    // The allocator, its size argument, and a chain.
    HOLDER_MAPPING, // A chain.
    HOLDER_STREAM,  // A chain.
    HOLDER_STANDARD_INPUT,
    HOLDER_FRAME, // A place.
    HOLDER_SYSTEM_FRAME,
    HOLDER_GLOBAL,       // The place of an image's offset 0. A fact adds a range of offsets.
    HOLDER_THREAD_LOCAL, // Likewise.
    HOLDER_ENVIRONMENT,  // A name.
    HOLDER_OTHER,        // One of the following.
    HOLDER_LENT_FRAME,   // A place. Its marked bytes are those that sandboxed code touched.
};

enum other { OTHER_UNKNOWN, OTHER_ARGUMENTS, OTHER_BREAK, OTHER_SHARED, OTHER_SYSTEM };

enum mark {
    MARK_COPY,
    MARK_DERIVED,
    MARK_SENT,
    MARK_KEPT,
    MARK_SPILLED,
    MARK_DEPENDENT,
    MARK_DEPENDENT_SENT,
    MARK_DEPENDENT_KEPT,
    MARK_COUNT
};

// Sorted ranges of offsets, none of which meets the next.
struct ranges {
    struct item {
        uint64_t low;
        uint64_t high;
        bool is_new;
    } * items;
    unsigned count;
    unsigned capacity;
    struct holder *holder;
    uint32_t touch; // They were touched by this, or if it is 0 they bear `mark`.
    enum mark mark;
    bool is_waiting;
    struct ranges *next_waiting;
};

struct holder {
    uint32_t id;
    uint8_t kind;
    uint8_t marks;         // A bit for each.
    struct ranges *marked; // For variables, in place of `marks`: a set for each mark.
    unsigned word_count;
    uint64_t words[];
};

static inline bool holder_is_variable(const struct holder *holder) {
    return holder->marked;
}

struct holder *holder_find(enum holder_kind kind, const uint64_t *words, unsigned count);
#define HOLDER(kind, ...)                                                                          \
    holder_find(kind, (uint64_t[]){__VA_ARGS__}, sizeof(uint64_t[]){__VA_ARGS__} / sizeof(uint64_t))
// With the running call's chain after `words`. The C library's own memory has none.
struct holder *holder_of_chain(const struct task *task, enum holder_kind kind,
                               const uint64_t *words, unsigned count);
// NULL for the frames of a model's library, which its own domain looks after.
struct holder *holder_of_frame(const struct activation *frame);

// In all of these, the range of offsets matters only for variables.
void holder_append(const struct holder *holder, uint64_t low, uint64_t high);
bool holder_has(const struct holder *holder, enum mark mark, uint64_t low, uint64_t high);
void holder_mark(struct holder *holder, enum mark mark, uint64_t low, uint64_t high);
// Marks a variable's bytes, and widens the range to all around them that have the mark.
void holder_cover(struct holder *holder, enum mark mark, uint64_t *low, uint64_t *high);
// Widens the range to all that is known to be touched by the same.
void holder_touch(struct holder *holder, uint32_t touch, uint64_t *low, uint64_t *high);

// Sends the ranges that have grown.
void holders_flush(void);
