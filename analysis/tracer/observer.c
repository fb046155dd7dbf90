// The observer of drivers.
#include "observer.h"

#include "objects.h"

bool observer_configure(const char *kind, struct fields *fields) {
    (void)kind, (void)fields;
    return false;
}

bool observer_ends_block(instr_t *instr) {
    (void)instr;
    return false;
}

void observer_refine(instr_t *instr, struct flow *flow, opnd_t recorded[MOST_RECORDED]) {
    (void)instr, (void)flow, (void)recorded;
}

void *observer_block(struct block *block, instrlist_t *code) {
    (void)code;
    return block;
}

void observer_instrument(void *context, instrlist_t *code, void *observed) {
    (void)context, (void)code, (void)observed;
}

void observer_load(struct thread *thread, struct instruction *at, uintptr_t address, size_t size) {
    objects_accessed(thread, at, address, size);
}

static void note_stored(struct thread *thread, struct instruction *at, uintptr_t address,
                        size_t size) {
    objects_accessed(thread, at, address, size);
    uint8_t tags = shadow_union(address, size);
    if (tags) {
        at->stored |= tags & DIRECT_TAGS;
        objects_note_secret(thread, at, address, size, tags);
    }
}

void observer_fill(struct thread *thread, struct instruction *at, uintptr_t address, size_t size,
                   uint8_t tags) {
    shadow_fill(address, size, tags);
    note_stored(thread, at, address, size);
}

void observer_copy(struct thread *thread, struct instruction *at, uintptr_t to, uintptr_t from,
                   size_t size) {
    objects_accessed(thread, at, from, size);
    at->loaded |= shadow_union(from, size) & DIRECT_TAGS;
    shadow_copy(to, from, size);
    note_stored(thread, at, to, size);
}

void observer_saved_vectors(struct thread *thread, const struct flow *flow, uintptr_t area) {
    (void)flow;
    thread_note_tags(thread, area);
}
