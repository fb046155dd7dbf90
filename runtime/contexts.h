// Tells which heap an allocation is for. Most calls say so themselves; for the others, the call
// stack is walked through the plan's trees.
#pragma once

#include "own.h"
#include "places.h"

static inline const struct table_edge *find_root_edge(const struct tree *tree, uint32_t place) {
    for (uint32_t hash = place * 0x9e3779b1U >> 16;; hash++) {
        unsigned number = tree->root_index[hash & tree->index_mask];
        if (!number)
            return NULL;
        if (tree->edges[number].place == place)
            return &tree->edges[number];
    }
}

static inline const struct table_edge *find_edge(const struct tree *tree, uint32_t node,
                                                 uint32_t place) {
    if (node == NODE_ROOT)
        return find_root_edge(tree, place);
    const struct table_edge *edge = &tree->edges[node];
    while (edge->place < place && !edge->ends_node)
        edge++;
    return edge->place == place ? edge : NULL;
}

// Returns the allocation's site if it goes to the tree's heap, and otherwise 0. `frame` is the
// frame pointer of the function that the library called.
static __attribute__((noinline)) uint32_t walk_tree(const struct tree *tree, uintptr_t *frame) {
    uintptr_t *rbp = (uintptr_t *)frame[0];
    uintptr_t *rsp = frame + 2;
    const struct table_edge *site = NULL;
    for (uint32_t node = NODE_ROOT;;) {
        // The trees know the stock library, which has none of these.
        if (rsp[-1] == (uintptr_t)raised_return) {
            rsp = rbp + 2;
            rbp = (uintptr_t *)*rbp;
        }
        uintptr_t caller = rsp[-1] == (uintptr_t)admitted_return ? thread.diverted_return : rsp[-1];
        const struct table_edge *edge = find_edge(tree, node, place_of(caller));
        if (node == NODE_ROOT)
            site = edge;
        if (!edge)
            return site && site->inverts ? site->place : 0;
        node = edge->next;
        if (node == NODE_LEAF)
            return site->inverts ? 0 : site->place;
        rsp = (edge->base_is_rbp ? rbp : rsp) + edge->frame_words;
        if (edge->saved_rbp_words)
            rbp = (uintptr_t *)rsp[edge->saved_rbp_words];
    }
}

struct home {
    bool is_protected;
    uint8_t domain;
    uint32_t site; // 0 if the call named its heap.
};

static inline struct home find_home(uintptr_t *frame) {
    unsigned verdict = thread.verdict;
    thread.verdict = VERDICT_NONE;
    struct home home = {.is_protected = verdict != VERDICT_ORDINARY, .domain = CONNECTION};
    if (verdict == VERDICT_NONE) {
        home.site = walk_tree(&sealed.trees[CONNECTION], frame);
        if (!home.site && sealed.own_tree.edges)
            home.site = own_site(frame);
        home.is_protected = home.site;
    }
    if (thread.level != LEVEL_LONG_TERM || !home.is_protected || verdict == VERDICT_CONNECTION)
        return home;
    uint32_t site =
        walk_tree(&sealed.trees[LONG_TERM], verdict == VERDICT_EITHER ? thread.site_frame : frame);
    return site ? (struct home){true, LONG_TERM, site} : home;
}
