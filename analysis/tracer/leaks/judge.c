#include "judge.h"

#include "../shadow.h"
#include "../words.h"
#include "../workload/facts.h"
#include "../workload/layout.h"
#include "capture.h"
#include "hardened.h"
#include "history.h"

// In the order of `Memory` in `leaks.rs`.
enum memory { IN_STACK, IN_HEAP, IN_GLOBAL, IN_THREAD_LOCAL, IN_OTHER };

enum { PAGE = 4096 };

// An instruction, with a kind of memory.
struct site {
    struct instruction *at;
    uint8_t memory;
    uint8_t share;
    bool is_waiting;
    int64_t repeats; // Since the last flush.
    struct site *next_waiting;
};

// For each byte of a block, the leak that wrote it, if it is the first secret byte of that write.
struct blame {
    struct site *sites[BLOCK_SIZE];
};

static struct map sites;
static struct map blames;
static struct site *waiting;
static uint64_t secret_writes;

static enum memory memory_at(const struct task *task, uintptr_t address) {
    const struct object *object = layout_object(LEVEL_BLOCK, address);
    if (object && object->holder && object->holder->kind != HOLDER_ENVIRONMENT)
        return object->image ? IN_THREAD_LOCAL : IN_HEAP;
    object = layout_object(LEVEL_MAPPING, address);
    if (object && object->image)
        return IN_GLOBAL;
    return address - (task->stack_pointer - STACK_MARGIN) < LARGEST_FRAME ? IN_STACK : IN_OTHER;
}

static struct site *find_site(const struct task *task, struct instruction *at, uintptr_t address) {
    enum share share = hardened_share_at(address);
    enum memory memory = memory_at(task, address - (share == SHARE_MASK ? MASK_DISTANCE : 0));
    uint64_t *found = map_at(&sites, (uint64_t)at->id << 8 | memory << 4 | share);
    if (!*found) {
        struct site *site = store_take(sizeof *site);
        *site = (struct site){.at = at, .memory = memory, .share = share};
        *found = (uintptr_t)site;
    }
    return (struct site *)*found;
}

static void count(struct site *site, int change) {
    site->repeats += change;
    if (!site->is_waiting) {
        site->is_waiting = true;
        site->next_waiting = waiting;
        waiting = site;
    }
}

static struct site **blame_of(uintptr_t address) {
    uint64_t *found = map_at(&blames, address / BLOCK_SIZE);
    if (!*found)
        *found = (uintptr_t)store_take(sizeof(struct blame));
    return &((struct blame *)*found)->sites[address % BLOCK_SIZE];
}

static uintptr_t first_tagged(uintptr_t start, uintptr_t end) {
    const uint8_t *tags = shadow_tags(start);
    while (start < end && !*tags++)
        start++;
    return start;
}

// If a secret's mask comes back, its data share tells whether the secret did. Zeros are a wipe.
static bool masks_secret(uintptr_t start, uintptr_t end, const uint8_t *value) {
    if (!settings.is_masked ||
        first_tagged(start - MASK_DISTANCE, end - MASK_DISTANCE) == end - MASK_DISTANCE)
        return false;
    uint8_t written = 0;
    for (uintptr_t at = start; at < end; at++)
        written |= value[at % BLOCK_SIZE];
    return written && hardened_share_at(start) == SHARE_MASK;
}

void judge_write(struct task *task, struct instruction *at, uintptr_t start, uintptr_t end,
                 const void *value) {
    bool repeats = history_repeats(start & -(uintptr_t)BLOCK_SIZE, value);
    uintptr_t secret = at ? first_tagged(start, end) : end;
    secret_writes += secret < end;
    if (!repeats || !at)
        return;
    if (secret == end && (notes[at->id].is_spill || !masks_secret(start, end, value)))
        return;
    struct site *site = find_site(task, at, start);
    count(site, 1);
    if (secret < end)
        *blame_of(secret) = site;
}

void judge_range(struct task *task, struct instruction *at, uintptr_t start, uintptr_t end) {
    static uint8_t page[PAGE];
    for (uintptr_t stop; start < end; start = stop) {
        uintptr_t first = start & -(uintptr_t)BLOCK_SIZE;
        stop = (start | (PAGE - 1)) + 1 < end ? (start | (PAGE - 1)) + 1 : end;
        if (!dr_safe_read((void *)first, ((stop - 1) | (BLOCK_SIZE - 1)) + 1 - first, page, NULL))
            continue;
        for (uintptr_t block = first; block < stop; block += BLOCK_SIZE)
            judge_write(task, at, block > start ? block : start,
                        block + BLOCK_SIZE < stop ? block + BLOCK_SIZE : stop,
                        page + block - first);
    }
}

static void drop_blame(uintptr_t start, uintptr_t end, bool forgives) {
    for (uintptr_t stop; blames.used && start < end; start = stop) {
        stop = (start | (BLOCK_SIZE - 1)) + 1 < end ? (start | (BLOCK_SIZE - 1)) + 1 : end;
        if (!map_has(&blames, start / BLOCK_SIZE))
            continue;
        for (struct site **site = blame_of(start); start < stop; start++, site++) {
            if (*site && forgives && *shadow_tags(start))
                count(*site, -1);
            *site = NULL;
        }
    }
}

void judge_overwritten(uintptr_t start, uintptr_t end) {
    drop_blame(start, end, false);
}

void judge_declassified(uintptr_t start, uintptr_t end) {
    drop_blame(start, end, true);
}

void judge_flush(void) {
    for (; waiting; waiting = waiting->next_waiting) {
        FACT(FACT_LEAK, place_of(waiting->at), waiting->memory, waiting->share, waiting->repeats);
        waiting->repeats = 0;
        waiting->is_waiting = false;
    }
    if (secret_writes || history_dropped)
        FACT(FACT_CHECKED, secret_writes, history_dropped);
    secret_writes = history_dropped = 0;
}
