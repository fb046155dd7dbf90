// Tells whether an allocation is protected. Most calls say so themselves; for the others, the call
// stack is walked through the plan's tree.
#pragma once

#include "runtime.h"

static inline uint32_t place_of(uintptr_t address) {
    for (unsigned i = 1; i < sealed.tables->image_count; i++)
        if (address - sealed.biases[i] < sealed.images[i].size)
            return sealed.images[i].first_place + (address - sealed.biases[i]);
    return 0;
}

static inline const struct table_edge *find_root_edge(uint32_t place) {
    for (uint32_t hash = place * 0x9e3779b1U >> 16;; hash++) {
        unsigned number = sealed.root_index[hash & (sealed.tables->index_size - 1)];
        if (!number)
            return NULL;
        if (sealed.edges[number].place == place)
            return &sealed.edges[number];
    }
}

static inline const struct table_edge *find_edge(uint32_t node, uint32_t place) {
    if (node == NODE_ROOT)
        return find_root_edge(place);
    const struct table_edge *edge = &sealed.edges[node];
    while (edge->place != place && !edge->ends_node)
        edge++;
    return edge->place == place ? edge : NULL;
}

// `frame` is the frame pointer of the function that the library called.
static __attribute__((noinline)) bool walk_tree(uintptr_t *frame) {
    uintptr_t *rbp = (uintptr_t *)frame[0];
    uintptr_t *rsp = frame + 2;
    for (uint32_t node = NODE_ROOT;;) {
        const struct table_edge *edge = find_edge(node, place_of(rsp[-1]));
        if (!edge)
            return false;
        node = edge->next;
        if (node == NODE_PROTECT)
            return true;
        rsp = (edge->base_is_rbp ? rbp : rsp) + edge->frame_words;
        if (edge->saved_rbp_words)
            rbp = (uintptr_t *)rsp[edge->saved_rbp_words];
    }
}

static inline bool is_secret_context(uintptr_t *frame) {
    unsigned verdict = thread.verdict;
    thread.verdict = VERDICT_NONE;
    return verdict == VERDICT_NONE ? walk_tree(frame) : verdict == VERDICT_PROTECT;
}
