#include "calls.h"

enum { MOST_NODES = 1 << 26 };

struct calls calls;

static struct map edge_ids;
static struct map node_ids;

void calls_start(void) {
    calls.nodes = store_reserve(MOST_NODES * sizeof *calls.nodes);
    calls.count = 1;
}

static uint32_t find_child(uint32_t parent, uint32_t branch, uint32_t function) {
    uint64_t *edge = map_at(&edge_ids, (uint64_t)branch << 32 | function);
    if (!*edge)
        *edge = edge_ids.used;
    uint64_t *id = map_at(&node_ids, (uint64_t)parent << 32 | *edge);
    if (!*id) {
        if (calls.count == MOST_NODES)
            fail("too many call chains");
        *id = calls.count++;
        calls.nodes[*id] = (struct node){.parent = parent, .branch = branch, .function = function};
    }
    return *id;
}

// The node of this frame that is already running a function: jumps may go round in a loop.
static uint32_t running_in_frame(const struct thread *thread, uint32_t function) {
    uint32_t caller = thread->depth ? thread->frames[thread->depth - 1].caller : 0;
    for (uint32_t id = thread->node; id && id != caller; id = calls.nodes[id].parent)
        if (calls.nodes[id].function == function)
            return id;
    return 0;
}

void calls_enter(struct thread *thread, const struct instruction *entry) {
    uint32_t running = running_in_frame(thread, entry->id);
    if (running) {
        thread->node = running;
        return;
    }
    const struct instruction *from = thread->branch;
    uint32_t branch = from && from->role == ROLE_DOMAIN ? from->id : 0;
    struct node *parent = &calls.nodes[thread->node];
    const struct node *last = &calls.nodes[parent->last_child];
    if (last->function != entry->id || last->branch != branch)
        parent->last_child = find_child(thread->node, branch, entry->id);
    thread->node = parent->last_child;
    calls.nodes[thread->node].calls++;
}

void calls_leave(struct thread *thread) {
    struct frame *frame = &thread->frames[thread->depth - 1];
    if (frame->highest_touched > frame->slot)
        for (uint32_t id = thread->node; id && id != frame->caller; id = calls.nodes[id].parent)
            calls.nodes[id].reaches_up = true;
    if (thread->depth > 1 && frame->call && frame->highest_touched > frame[-1].highest_touched)
        frame[-1].highest_touched = frame->highest_touched;
    thread->node = frame->caller;
}
