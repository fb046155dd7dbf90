// Tells which heap an allocation is for. Most calls say so themselves; for the others, the call
// stack is walked through the plan's trees.
#pragma once

#include "own.h"
#include "places.h"

static inline const struct table_edge *
find_in_index(const struct tree *tree, const struct table_edge *heading, uint32_t place) {
    for (uint32_t hash = place * 0x9e3779b1U >> 16;; hash++) {
        unsigned distance = tree->index[heading->place + (hash & heading->next)];
        if (!distance)
            return NULL;
        if (heading[distance].place == place)
            return &heading[distance];
    }
}

static inline const struct table_edge *find_edge(const struct tree *tree, uint32_t node,
                                                 uint32_t place) {
    const struct table_edge *edge = &tree->edges[node];
    if (edge->is_heading)
        return find_in_index(tree, edge, place);
    while (edge->place < place && !edge->ends_node)
        edge++;
    return edge->place == place ? edge : NULL;
}

// Where a walk stands: just above a return address, with the rbp of the code that it leads to.
struct cursor {
    uintptr_t *rsp;
    uintptr_t *rbp;
};

// Masked code saves rbp masked, and it is an alias then.
static inline uintptr_t *saved_rbp(const uintptr_t *slot, bool is_masked) {
    return real_of((void *)(IS_MASKED && is_masked ? masked_word(slot) : *slot));
}

static inline struct cursor above_frame(uintptr_t *frame, bool is_masked) {
    return (struct cursor){frame + 2, saved_rbp(frame, is_masked)};
}

// Steps over the frames between masked code and foreign code, which the trees do not know.
static inline void skip_masking(struct cursor *at) {
    while (IS_MASKED && (at->rsp[-1] == (uintptr_t)foreign_return ||
                         at->rsp[-1] == (uintptr_t)same_level_return))
        *at = above_frame(at->rbp, at->rsp[-1] == (uintptr_t)foreign_return);
}

static inline void follow(struct cursor *at, const struct table_edge *edge, uintptr_t caller) {
    at->rsp = (edge->base_is_rbp ? at->rbp : at->rsp) + edge->frame_words;
    if (edge->saved_rbp_words)
        at->rbp = saved_rbp(at->rsp + edge->saved_rbp_words, origin_of(caller) != caller);
}

// Returns the allocation's site if it goes to the tree's heap, and otherwise 0. `frame` is the
// frame pointer of the function that the library called.
static __attribute__((noinline)) uint32_t walk_tree(const struct tree *tree, uintptr_t *frame) {
    struct cursor at = above_frame(real_of(frame), is_alias(frame));
    const struct table_edge *site = NULL;
    for (uint32_t node = NODE_ROOT;;) {
        // The trees know the stock library, which has none of these.
        skip_masking(&at);
        if (at.rsp[-1] == (uintptr_t)raised_return) {
            at = above_frame(at.rbp, false);
            skip_masking(&at);
        }
        uintptr_t caller =
            at.rsp[-1] == (uintptr_t)admitted_return ? thread.diverted_return : at.rsp[-1];
        const struct table_edge *edge = find_edge(tree, node, place_of(caller));
        if (node == NODE_ROOT)
            site = edge;
        if (!edge)
            return site && site->inverts ? site->place : 0;
        node = edge->next;
        if (node == NODE_LEAF)
            return site->inverts ? 0 : site->place;
        follow(&at, edge, caller);
    }
}

struct home {
    bool is_protected;
    bool feeds_pool;
    uint8_t domain;
    uint32_t site; // 0 if the call named its heap.
};

static inline struct home find_home(uintptr_t *frame) {
    unsigned verdict = thread.verdict;
    thread.verdict = VERDICT_NONE;
    struct home home = {.is_protected = verdict != VERDICT_ORDINARY, .domain = CONNECTION};
    if (verdict == VERDICT_NONE) {
        home.site = walk_tree(&sealed.trees[CONNECTION], frame);
        if (!home.site && sealed.own_tree.edges) {
            struct own_rule rule = own_rule_for(frame);
            home.site = rule.site;
            home.feeds_pool = rule.feeds_pool;
        }
        home.is_protected = home.site;
    }
    if (thread.level != LEVEL_LONG_TERM || !home.is_protected || verdict == VERDICT_CONNECTION)
        return home;
    uint32_t site =
        walk_tree(&sealed.trees[LONG_TERM], verdict == VERDICT_EITHER ? thread.site_frame : frame);
    return site ? (struct home){.is_protected = true, .domain = LONG_TERM, .site = site} : home;
}
