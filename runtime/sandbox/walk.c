// The table of return addresses. Entries never change, so it is read with no lock.
#include "walk.h"

#include <dlfcn.h>
#include <sys/mman.h>

enum { SLOTS = 1 << 16, MOST_FRAMES = SLOTS * 3 / 4, UNLOADED = 1 };

// Frames are dense, so that a small program touches few pages.
static struct table {
    unsigned count;
    uint16_t slots[SLOTS]; // One more than a frame's index.
    struct frame frames[MOST_FRAMES];
} * table;

// Stands for the inner call in a walk that is no allocation's.
static const struct frame no_chain;

static unsigned first_slot(uintptr_t address, const struct frame *inner) {
    return (address + ((uintptr_t)inner << 20)) * 0x9e3779b97f4a7c15 >> 48;
}

// Two threads may add the same frame, and then the first one is used.
static __attribute__((noinline)) const struct frame *add(struct walk *walk, uintptr_t address,
                                                         const struct frame *inner,
                                                         void (*decide)(struct frame *)) {
    unsigned index = table->count < MOST_FRAMES
                         ? __atomic_fetch_add(&table->count, 1, __ATOMIC_RELAXED)
                         : MOST_FRAMES;
    struct frame made = {.address = address, .inner = inner};
    frame_describe(&made);
    if (index >= MOST_FRAMES) {
        walk->spare = made;
        return decide ? NULL : &walk->spare;
    }
    if (decide)
        decide(&made);
    table->frames[index] = made;
    for (unsigned slot = first_slot(address, inner);; slot = (slot + 1) % SLOTS) {
        uint16_t empty = 0;
        if (__atomic_compare_exchange_n(&table->slots[slot], &empty, index + 1, false,
                                        __ATOMIC_RELEASE, __ATOMIC_RELAXED))
            return &table->frames[index];
    }
}

const struct frame *walk_below(struct walk *walk, const struct frame *inner,
                               void (*decide)(struct frame *)) {
    uintptr_t address = ((const uintptr_t *)walk->rsp)[-1];
    for (unsigned slot = first_slot(address, inner);; slot = (slot + 1) % SLOTS) {
        unsigned number = __atomic_load_n(&table->slots[slot], __ATOMIC_ACQUIRE);
        if (!number)
            return add(walk, address, inner, decide);
        const struct frame *frame = &table->frames[number - 1];
        if (frame->address == address && frame->inner == inner)
            return frame;
    }
}

const struct frame *walk_frame(struct walk *walk) {
    return walk_below(walk, &no_chain, NULL);
}

// Other code may come to lie at the same addresses.
EXPORT int dlclose(void *handle) {
    int result = ((__typeof__(&dlclose))dlsym(RTLD_NEXT, "dlclose"))(handle);
    for (unsigned i = 0; table && i < table->count && i < MOST_FRAMES; i++) {
        struct dl_find_object found;
        if (table->frames[i].address && _dl_find_object((void *)table->frames[i].address, &found))
            table->frames[i].address = UNLOADED;
    }
    return result;
}

void walk_prepare(void) {
    frames_prepare();
    table = (struct table *)pages_reserve(sizeof *table, 0);
    if (!pages_close((uintptr_t)table, sizeof *table, PROT_READ | PROT_WRITE))
        stop_starting("no memory for the sandbox's tables");
}
