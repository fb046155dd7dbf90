#include "objects.h"

enum { MOST_RECORDS = 1 << 26, GLOBAL_GRAIN = 8 };

struct objects objects;

static struct map chain_ids;
static struct map context_ids;
static uint32_t spare_object;

void objects_start(void) {
    objects.chains = store_reserve(MOST_RECORDS * sizeof *objects.chains);
    objects.contexts = store_reserve(MOST_RECORDS * sizeof *objects.contexts);
    objects.all = store_reserve(MOST_RECORDS * sizeof *objects.all);
    objects.chain_count = objects.context_count = objects.count = 1;
}

static uint32_t next_id(uint32_t *count) {
    if (*count == MOST_RECORDS)
        fail("too many live objects or call chains");
    return (*count)++;
}

static bool has_role(const struct frame *frame, enum role role) {
    return frame->call && frame->call->role == role;
}

static uint32_t intern_chain(struct frame *frames, unsigned depth) {
    unsigned first = depth;
    while (first && has_role(&frames[first - 1], ROLE_DOMAIN) && !frames[first - 1].chain)
        first--;
    uint32_t chain = first ? frames[first - 1].chain : 0;
    for (unsigned i = first; i < depth; i++) {
        uint64_t *id = map_at(&chain_ids, (uint64_t)chain << 32 | frames[i].call->id);
        if (!*id) {
            *id = next_id(&objects.chain_count);
            objects.chains[*id] = (struct chain){.call = frames[i].call,
                                                 .parent = chain,
                                                 .length = objects.chains[chain].length + 1};
        }
        chain = frames[i].chain = *id;
    }
    return chain;
}

static uint32_t intern_context(uint32_t chain, uint32_t node, bool in_system) {
    uint64_t *id = map_at(&context_ids, (uint64_t)chain << 32 | node << 1 | in_system);
    if (!*id) {
        const struct chain *site = &objects.chains[chain];
        while (site->call->in_wrapper && site->parent)
            site = &objects.chains[site->parent];
        *id = next_id(&objects.context_count);
        objects.contexts[*id] = (struct context){
            .chain = chain, .node = node, .site = site->call->id, .in_system = in_system};
    }
    return *id;
}

struct object *object_at(uintptr_t address) {
    uint32_t owner = *shadow_owner(address);
    return owner ? &objects.all[owner] : NULL;
}

// How many of the calls that led to the object have returned by now.
static uint32_t calls_outlived(const struct object *object, const struct thread *thread) {
    if (thread != object->thread)
        return UINT32_MAX;
    unsigned shared = thread->depth < object->depth ? thread->depth : object->depth;
    while (shared && thread->frames[shared - 1].serial > object->serial)
        shared--;
    return object->depth - shared;
}

// A reallocated object keeps its heap, so what befell it counts for its earlier contexts too.
static void add_to_contexts(uint32_t id, const struct thread *thread) {
    const struct object last = objects.all[id];
    for (; id; id = objects.all[id].previous) {
        const struct object *object = &objects.all[id];
        struct context *context = &objects.contexts[object->context];
        context->handed_out |= object->handed_out || last.handed_out;
        context->received |= object->received || last.received;
        context->wiped |= object->wiped;
        context->tags |= object->tags;
        context->long_term |= object->long_term;
        if (object->longest_run > context->longest_run)
            context->longest_run = object->longest_run;
        uint32_t outlived = calls_outlived(object, thread);
        if (outlived > context->owner_depth)
            context->owner_depth = outlived;
    }
}

static void retire(uint32_t id, const struct thread *thread) {
    add_to_contexts(id, thread);
    while (id) {
        uint32_t previous = objects.all[id].previous;
        objects.all[id] = (struct object){.previous = spare_object};
        spare_object = id;
        id = previous;
    }
}

// The objects stay, since an exec may fail, or be that of a child that shares this memory.
void objects_finish(void) {
    for (uint32_t id = 1; id < objects.count; id++) {
        const struct object *object = &objects.all[id];
        if (object->context && object_at(object->start) == object)
            add_to_contexts(id, NULL);
    }
}

static bool holds_long_term(uintptr_t address, size_t size) {
    return shadow_longest_run(address, size, TAG_LONG_TERM) >= config.shortest_secret;
}

static void note_run(struct object *object, uintptr_t address, size_t size, uint8_t tags) {
    object->tags |= tags;
    bool may_be_long_term = tags & TAG_LONG_TERM && !object->long_term;
    if (!(tags & DIRECT_TAGS) || (object->longest_run == LONGEST_RUN && !may_be_long_term))
        return;
    uintptr_t low = address - object->start > LONGEST_RUN ? address - LONGEST_RUN : object->start;
    uintptr_t high = address + size + LONGEST_RUN;
    if (high > object->start + object->size)
        high = object->start + object->size;
    if (high <= low)
        return;
    unsigned run = shadow_longest_run(low, high - low, DIRECT_TAGS);
    if (run > object->longest_run)
        object->longest_run = run;
    object->long_term |= may_be_long_term && holds_long_term(low, high - low);
}

static void judge_by_contents(struct object *object) {
    object->tags = shadow_union(object->start, object->size);
    object->longest_run =
        object->tags ? shadow_longest_run(object->start, object->size, DIRECT_TAGS) : 0;
    object->long_term =
        object->tags & TAG_LONG_TERM && holds_long_term(object->start, object->size);
}

static void note_touch(const struct thread *thread, struct object *object) {
    object->last_node = thread->node;
    if (thread->node)
        *map_at(&calls.touches, (uint64_t)thread->node << 32 | object->context) = 1;
}

void object_allocated(struct thread *thread, uintptr_t start, size_t size, uintptr_t old_start) {
    uint32_t previous = old_start ? *shadow_owner(old_start) : 0;
    size_t kept = old_start ? size : 0;
    if (previous) {
        const struct object *old = &objects.all[previous];
        kept = old->size < size ? old->size : size;
        shadow_set_owner(old->start, old->size, 0);
    }
    shadow_fill(start + kept, size - kept, 0);

    unsigned depth = thread->depth;
    while (depth && has_role(&thread->frames[depth - 1], ROLE_SYSTEM))
        depth--;
    uint32_t chain = intern_chain(thread->frames, depth);
    if (!chain) {
        retire(previous, NULL);
        return;
    }
    uint32_t context = intern_context(chain, thread->node, depth != thread->depth);
    objects.contexts[context].count++;

    uint32_t id = spare_object ? spare_object : next_id(&objects.count);
    spare_object = objects.all[id].previous;
    objects.all[id] = (struct object){.start = start,
                                      .size = size,
                                      .serial = thread_serial,
                                      .thread = thread,
                                      .depth = depth,
                                      .context = context,
                                      .previous = previous,
                                      .site = objects.contexts[context].site};
    shadow_set_owner(start, size, id);
    thread->newest_object = id;
    note_touch(thread, &objects.all[id]);
    if (kept)
        judge_by_contents(&objects.all[id]);
}

// A buffer that grows by allocating, copying and freeing is one object, as with `realloc`. Which of
// its sizes is the last depends on the data, so none of them may pass for a temporary.
static struct object *successor_of(const struct object *old, const struct thread *thread) {
    struct object *newest = &objects.all[thread->newest_object];
    if (newest->site != old->site || newest->size <= old->size || newest->previous)
        return NULL;
    uint32_t calls_to_site = 1;
    const struct chain *chain = &objects.chains[objects.contexts[newest->context].chain];
    for (; chain->call->id != newest->site; chain = &objects.chains[chain->parent])
        calls_to_site++;
    return calls_outlived(newest, thread) <= calls_to_site ? newest : NULL;
}

void object_freed(struct thread *thread, uintptr_t start) {
    uint32_t id = *shadow_owner(start);
    if (!id)
        return;
    shadow_fill(start, objects.all[id].size, 0);
    shadow_set_owner(start, objects.all[id].size, 0);
    struct object *successor = successor_of(&objects.all[id], thread);
    if (successor)
        successor->previous = id;
    else
        retire(id, thread);
}

static uint64_t *global_at(struct map *map, unsigned image, uintptr_t address) {
    uint64_t offset = (address - config.images[image].bias) & ~(uint64_t)(GLOBAL_GRAIN - 1);
    return map_at(map, (uint64_t)image << 48 | offset);
}

void objects_note_access(struct thread *thread, struct instruction *at, uintptr_t address,
                         size_t size) {
    if (thread->in_allocator)
        return;
    struct object *object = object_at(address);
    if (!object) {
        // The dynamic linker's work on an image is over before any of it is protected.
        bool by_program = at->role == ROLE_PROGRAM && !is_inside(thread, at);
        unsigned image = by_program ? config_image_at(address) : 0;
        if (config.images[image].role == ROLE_DOMAIN)
            *global_at(&objects.touched_globals, image, address) = 1;
        return;
    }
    if (object->site != at->last_site) {
        at->last_site = object->site;
        *map_at(&objects.accesses, (uint64_t)at->id << 32 | object->site) = 1;
    }
    // String functions read past their object's end; that is no use of the next one.
    if (address + size > object->start + object->size)
        return;
    object->handed_out |= !is_inside(thread, at);
    if (object->last_node != thread->node)
        note_touch(thread, object);
}

void objects_note_field(uintptr_t address, size_t size) {
    const struct object *object = object_at(address);
    if (!object)
        return;
    size_t offset = address - object->start;
    *map_at(&objects.fields, (uint64_t)object->site << 32 | (uint32_t)offset) =
        size < object->size - offset ? size : object->size - offset;
}

static void note_frame(struct thread *thread, struct instruction *at, uintptr_t address,
                       size_t size, uint8_t tags) {
    // A push saves a caller's register. If that holds a secret, the caller has the domain open.
    bool may_be_long_term = tags & TAG_LONG_TERM && !at->is_push;
    uint32_t node = thread->node;
    for (unsigned depth = thread->depth; depth; depth--) {
        struct frame *frame = &thread->frames[depth - 1];
        if (address >= frame->slot) {
            at = frame->call;
            node = frame->caller;
            continue;
        }
        if (!at || frame->slot - address > LARGEST_FRAME)
            return;
        at->frame |= tags & DIRECT_TAGS;
        if (address < frame->lowest_secret)
            frame->lowest_secret = address;
        size_t margin = config.shortest_secret - 1;
        if (may_be_long_term && !calls.nodes[node].holds_long_term)
            calls.nodes[node].holds_long_term =
                holds_long_term(address - margin, size + 2 * margin);
        return;
    }
}

static void note_global(unsigned image, uintptr_t address, size_t size, uint8_t tags) {
    uint64_t run = shadow_longest_run(address - LONGEST_RUN, size + 2 * (size_t)LONGEST_RUN,
                                      tags & DIRECT_TAGS ? DIRECT_TAGS : 0);
    for (uintptr_t at = address & ~(uintptr_t)(GLOBAL_GRAIN - 1); at < address + size;
         at += GLOBAL_GRAIN) {
        uint64_t *global = global_at(&objects.secret_globals, image, at);
        *global = (run > *global >> 8 ? run : *global >> 8) << 8 | (uint8_t)*global | tags;
    }
}

void objects_note_secret(struct thread *thread, struct instruction *at, uintptr_t address,
                         size_t size, uint8_t tags) {
    struct object *object = object_at(address);
    if (object) {
        if (!thread->in_allocator)
            note_run(object, address, size, tags);
        return;
    }
    unsigned image = config_image_at(address);
    if (image)
        note_global(image, address, size, tags);
    else
        note_frame(thread, at, address, size, tags);
}

// The output of a cipher is tagged while it is written, and known to be public only afterwards.
void objects_declassify(uintptr_t address, size_t size, uint8_t tags) {
    uint8_t held = shadow_union(address, size);
    if (!held)
        return;
    for (size_t i = 0; i < size; i++) {
        uint8_t *byte = shadow_tags(address + i);
        if (*byte)
            *byte = *byte & DIRECT_TAGS || !tags ? tags : *byte;
    }
    struct object *object = object_at(address);
    if (object && held & DIRECT_TAGS)
        judge_by_contents(object);
    else if (object)
        object->tags &= DIRECT_TAGS | shadow_union(object->start, object->size);
}
