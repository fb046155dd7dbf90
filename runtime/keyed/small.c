// Small objects, in slabs by size class. Free slots are all zeros.
#include "../size_classes.h"
#include "keyed.h"

#include <pthread.h>
#include <string.h>
#include <sys/single_threaded.h>

enum {
    CLASSES = 96,
    SHARDS = 8, // Threads spread over them, and a slab stays in its own.
    MOST_UNITS = 2 * LARGE / UNIT,
    WORTH_HUGE_PAGE = 500, // Allocations.
};

struct bin {
    pthread_mutex_t mutex;
    struct slab *with_room;
};

// Empty slabs by their size, and records whose memory has gone to another slab by their class.
struct spare {
    struct slab *spaces[MOST_UNITS + 1];
    struct slab *records[CLASSES];
};

static struct bin bins[SHARDS][ZONES][CLASSES];
static struct spare spares[ZONES];
static unsigned allocations[ZONES];
static __thread bool holds_all;
static __thread uint8_t own_shard; // One more than its index.

static bool needs_lock(void) {
    return !__libc_single_threaded && !holds_all;
}

#define EACH_BIN(bin)                                                                              \
    for (struct bin * (bin) = **bins; (bin) < **bins + sizeof bins / sizeof *(bin); (bin)++)

void small_lock_all(void) {
    if (__libc_single_threaded)
        return;
    EACH_BIN(bin) {
        pthread_mutex_lock(&bin->mutex);
    }
    holds_all = true;
}

void small_unlock_all(void) {
    if (!holds_all)
        return;
    holds_all = false;
    EACH_BIN(bin) {
        pthread_mutex_unlock(&bin->mutex);
    }
}

static unsigned shard_of_thread(void) {
    static unsigned threads;
    if (!own_shard)
        own_shard = __atomic_fetch_add(&threads, 1, __ATOMIC_RELAXED) % SHARDS + 1;
    return own_shard - 1;
}

static void add_to_list(struct slab **list, struct slab *slab) {
    slab->next = *list;
    slab->link = list;
    if (*list)
        (*list)->link = &slab->next;
    *list = slab;
}

static struct slab *take_from_list(struct slab *slab) {
    *slab->link = slab->next;
    if (slab->next)
        slab->next->link = slab->link;
    return slab;
}

static size_t words_for(size_t slots) {
    return (slots + 63) / 64;
}

static struct slab *make_record(unsigned zone, unsigned class) {
    // Two slots at least, so that the first and the last can have keys of different parity.
    size_t size = class_size(class), units = (2 * size + UNIT - 1) / UNIT;
    while (units * UNIT % size > units * UNIT / 8)
        units++;
    size_t count = units * UNIT / size;
    size_t head = (sizeof(struct slab) + count * sizeof(struct slot) + 7) & -8UL;
    size_t bits = 8 * words_for(count), labels = zone == ORDINARY ? 0 : count * sizeof(uint32_t);
    char *record = records_take(head + bits + labels);
    if (!record)
        return NULL;
    *(struct slab *)record = (struct slab){.slot_size = size,
                                           .reciprocal = ((uint64_t)1 << 40) / size + 1,
                                           .slot_count = count,
                                           .units = units,
                                           .class = class,
                                           .labels = labels ? (void *)(record + head + bits) : NULL,
                                           .free_slots = (void *)(record + head)};
    return (struct slab *)record;
}

static bool place(unsigned zone, struct slab *slab) {
    struct spare *spare = &spares[zone];
    size_t alignment = slab->slot_size & -slab->slot_size;
    struct slab *old = spare->spaces[slab->units];
    if (old && old->start % alignment == 0) {
        slab->start = take_from_list(old)->start;
        slab->is_lent = old->is_lent;
        // Stale pointers are likeliest to lead to the same place.
        for (size_t i = 0; i < slab->slot_count; i++) {
            struct object was = object_at(slab->start + i * slab->slot_size);
            slab->slots[i].key = was.slab ? old->slots[was.slot].key : 0;
        }
        add_to_list(&spare->records[old->class], old);
        return true;
    }
    slab->is_lent = false;
    memset(slab->slots, 0, slab->slot_count * sizeof *slab->slots);
    slab->start = space_take(zone, (size_t)slab->units * UNIT, alignment > UNIT ? alignment : UNIT);
    return slab->start;
}

static __attribute__((noinline)) struct slab *add_slab(struct bin *bin, unsigned zone,
                                                       unsigned class, unsigned shard) {
    space_lock();
    struct slab **records = &spares[zone].records[class];
    struct slab *slab = *records ? take_from_list(*records) : make_record(zone, class);
    if (slab && !place(zone, slab)) {
        add_to_list(records, slab);
        slab = NULL;
    }
    for (size_t word = 0; slab && word < words_for(slab->slot_count); word++) {
        size_t left = slab->slot_count - 64 * word;
        slab->free_slots[word] = left < 64 ? (1UL << left) - 1 : ~0UL;
    }
    for (size_t unit = 0; slab && unit < slab->units; unit++)
        keyed.slabs[slab->start / UNIT + unit] = slab;
    space_unlock();
    if (slab) {
        slab->shard = shard;
        add_to_list(&bin->with_room, slab);
    }
    return slab;
}

static inline void set_shadow(uintptr_t offset, size_t size, uint8_t key) {
    uint8_t *bytes = keyed.shadow + offset / GRANULE;
    size_t count = size / GRANULE;
    if (count > 3) {
        memset(bytes, key, count);
    } else if (count) {
        bytes[0] = bytes[count / 2] = bytes[count - 1] = key;
    }
}

static inline void *take_slot(struct slab *slab, size_t size) {
    uint64_t *word = slab->free_slots;
    while (!*word)
        word++;
    unsigned index = 64 * (word - slab->free_slots) + __builtin_ctzl(*word);
    *word &= *word - 1;
    if (++slab->live_count == slab->slot_count)
        take_from_list(slab);
    struct slot *slot = &slab->slots[index];
    bool is_first = index == 0, is_last = index + 1 == slab->slot_count;
    uint8_t key = key_choose(slot->key, is_first ? 0 : slot[-1].key, is_last ? 0 : slot[1].key,
                             is_first || is_last ? is_last : -1);
    *slot = (struct slot){key, slab->slot_size - size};
    uintptr_t offset = slab->start + index * slab->slot_size;
    set_shadow(offset, padded_size(size), key);
    return (void *)with_key(key, offset);
}

// A slab is aligned as its slots' size is.
void *small_allocate(unsigned zone, size_t alignment, size_t size) {
    unsigned class = class_for(size > alignment ? size : alignment);
    while (alignment > GRAIN && class_size(class) % alignment)
        class += 1;
    bool locks = needs_lock();
    unsigned shard = locks ? shard_of_thread() : 0;
    struct bin *bin = &bins[shard][zone][class];
    if (locks)
        pthread_mutex_lock(&bin->mutex);
    struct slab *slab = bin->with_room ? bin->with_room : add_slab(bin, zone, class, shard);
    void *object = slab ? take_slot(slab, size) : NULL;
    if (locks)
        pthread_mutex_unlock(&bin->mutex);
    if (allocations[zone] <= WORTH_HUGE_PAGE && object && ++allocations[zone] > WORTH_HUGE_PAGE)
        space_speed_up(zone);
    return object;
}

bool small_free(struct object object, uintptr_t address) {
    struct slab *slab = object.slab;
    unsigned zone = zone_of(address);
    struct bin *bin = &bins[slab->shard][zone][slab->class];
    bool locks = needs_lock();
    if (locks)
        pthread_mutex_lock(&bin->mutex);
    bool was_live = object_is_live(object) && object_start(object) == address;
    if (was_live) {
        size_t size = padded_size(object_size(object));
        set_shadow(offset_of(address), size, 0);
        memset((void *)address, 0, size);
        slab->free_slots[object.slot / 64] |= 1UL << object.slot % 64;
        if (slab->live_count-- == slab->slot_count)
            add_to_list(&bin->with_room, slab);
        if (!slab->live_count && (slab->next || bin->with_room != slab)) {
            space_lock();
            add_to_list(&spares[zone].spaces[slab->units], take_from_list(slab));
            space_unlock();
        }
    }
    if (locks)
        pthread_mutex_unlock(&bin->mutex);
    return was_live;
}

bool small_resize(struct object object, size_t size) {
    struct slab *slab = object.slab;
    if (size > slab->slot_size || slab->slot_size - size > slab->slot_size / 5 + GRANULE)
        return false;
    uintptr_t start = object_start(object);
    size_t old_size = object_size(object), old = padded_size(old_size), new = padded_size(size);
    if (size < old_size)
        memset((char *)start + size, 0, old - size);
    if (new > old)
        set_shadow(offset_of(start) + old, new - old, key_of(start));
    else
        set_shadow(offset_of(start) + new, old - new, 0);
    slab->slots[object.slot].slack = slab->slot_size - size;
    return true;
}
