// Tells from the calls that make an allocation which arena it goes to.
#include "arenas.h"

// For when a table is full, or the stack cannot be walked.
static const struct site *overflow(void) {
    static struct site unknown;
    unknown.arena = withheld_arena;
    return &unknown;
}

static void give_own_arena(struct frame *frame) {
    struct arena *arena = arena_make();
    frame->site.arena = arena ? arena : withheld_arena;
}

static void settle(struct frame *frame, enum fate fate) {
    frame->site.is_withheld = fate == FATE_WITHHELD;
    if (fate == FATE_LENT)
        frame->site.arena = lent_arena;
    // A log must name the site of each object.
    else if (fate == FATE_WITHHELD && !sealed.log_name)
        frame->site.arena = withheld_arena;
    else if (fate != FATE_UNDECIDED)
        give_own_arena(frame);
}

// The first call that no workload made may be a wrapper's, so one more is taken after it.
static void add_call(struct frame *frame, uint64_t place) {
    struct site *site = &frame->site;
    site->key = mix(site->key, place);
    enum fate fate = site->is_unseen ? FATE_DOUBTFUL : fact_for(site->key);
    site->is_unseen |= !fate;
    settle(frame, fate ? fate : FATE_UNDECIDED);
}

static void decide(struct frame *frame) {
    struct site *site = &frame->site;
    *site = frame->inner ? frame->inner->site
                         : (struct site){.key = ABOUT_CHAIN, .allocator = OF_GIVER};
    bool is_program = frame->origin == OF_PROGRAM;
    if (site->allocator != OF_PROGRAM && !is_program && frame->origin != OF_RUNTIME)
        site->allocator = frame->origin;
    if (site->allocator == OF_THROW ||
        (site->allocator == OF_SYSTEM && (is_program || !frame->size))) {
        site->arena = lent_arena;
        return;
    }
    if (is_program) {
        site->allocator = OF_PROGRAM;
        add_call(frame, frame->place);
    }
    if (!site->arena && !frame->size)
        add_call(frame, 0);
    if (!site->arena && !frame->size)
        give_own_arena(frame);
}

const struct site *site_of(struct walk *walk) {
    const struct frame *frame = NULL;
    do {
        frame = walk_below(walk, frame, decide);
        if (!frame)
            return overflow();
    } while (!frame->site.arena && walk_step(walk, frame));
    struct arena *arena = frame->site.arena;
    if (!arena)
        return overflow();
    if (!arena->site && arena != lent_arena && arena != withheld_arena)
        arena->site = frame;
    return &frame->site;
}
