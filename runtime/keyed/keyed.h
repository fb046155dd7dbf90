// A heap in which each object has a key. `docs/keyed-heap.md` gives the design.
//
//     | 0b100 | key: 8 bits | offset: 36 bits |       an address in the heap
//
// Each key is an alias of the same memory. The shadow has a byte for each granule of the offsets,
// which is the key of the object there, or 0. The allocator's own mappings have keys that no object
// gets, so checked code cannot touch them.
#pragma once

#include "../runtime.h"

#pragma GCC visibility push(hidden)

enum { BAND = 4, BAND_SHIFT = 44, KEY_SHIFT = 36, GRANULE = 16, KEYS = 64 };

// A zone for each domain, and then the ordinary one, which takes all the remaining offsets.
enum { ZONE_SHIFT = 33, ORDINARY = DOMAINS, ZONES };

enum { UNIT = 16 << 10, LARGE = 256 << 10 };

// Set before any code of the program's runs.
extern struct keyed {
    uint8_t keys[KEYS];
    uint8_t plain_key; // Its alias is the allocator's.
    bool is_used[256];
    uint8_t *shadow;
    struct slab **slabs; // By unit.
    char *records;       // The rest of what the allocator knows.
    uintptr_t first_offset;
    uint64_t seed;
} keyed;

extern __thread uint64_t keyed_random;

static inline bool is_keyed(uintptr_t address) {
    return address >> BAND_SHIFT == BAND;
}

static inline uint8_t key_of(uintptr_t address) {
    return address >> KEY_SHIFT;
}

static inline uintptr_t offset_of(uintptr_t address) {
    return address & (((uintptr_t)1 << KEY_SHIFT) - 1);
}

static inline uintptr_t with_key(uint8_t key, uintptr_t offset) {
    return (uintptr_t)BAND << BAND_SHIFT | (uintptr_t)key << KEY_SHIFT | offset;
}

static inline unsigned zone_of(uintptr_t address) {
    unsigned zone = offset_of(address) >> ZONE_SHIFT;
    return zone < ORDINARY ? zone : ORDINARY;
}

// An object of no size still has a granule.
static inline size_t padded_size(size_t size) {
    return size ? (size + GRANULE - 1) & -(size_t)GRANULE : GRANULE;
}

// A run of units with objects of one class, or with one large object.
struct slab {
    uintptr_t start; // An offset.
    size_t slot_size;
    uint64_t reciprocal; // Of that, in 40 bits. 0 for a large object.
    size_t large_size;
    struct slab *next;
    struct slab **link; // That leads here, in a list of slabs with room.
    uint16_t slot_count;
    uint16_t live_count;
    uint16_t units;
    uint8_t class;
    uint8_t shard;
    bool is_lent;
    uint32_t *labels; // Only in a domain.
    uint64_t *free_slots;
    struct __attribute__((packed)) slot {
        uint8_t key;    // It stays when the object is freed. 0 if there never was one.
        uint16_t slack; // From the object's size to the slot's.
    } slots[];
};

struct object {
    struct slab *slab; // NULL if no slot is there.
    unsigned slot;
};

static inline struct object object_at(uintptr_t address) {
    uintptr_t offset = offset_of(address);
    struct slab *slab = keyed.slabs[offset / UNIT];
    unsigned slot = slab ? (offset - slab->start) * slab->reciprocal >> 40 : 0;
    return (struct object){slab && slot < slab->slot_count ? slab : NULL, slot};
}

static inline uintptr_t object_start(struct object object) {
    return with_key(object.slab->slots[object.slot].key,
                    object.slab->start + object.slot * object.slab->slot_size);
}

static inline size_t object_size(struct object object) {
    const struct slab *slab = object.slab;
    return slab->reciprocal ? slab->slot_size - slab->slots[object.slot].slack : slab->large_size;
}

static inline bool object_is_live(struct object object) {
    return !(object.slab->free_slots[object.slot / 64] >> object.slot % 64 & 1);
}

// Any key but those three. Unless `parity` is negative, its index has that.
static inline uint8_t key_choose(uint8_t last, uint8_t before, uint8_t after, int parity) {
    for (uint64_t state = keyed_random ? keyed_random : keyed.seed ^ (uintptr_t)&keyed_random;;) {
        keyed_random = state = state * 6364136223846793005 + 1442695040888963407;
        unsigned index = state >> 58;
        uint8_t key = keyed.keys[parity < 0 ? index : (index & ~1U) | parity];
        if (key != last && key != before && key != after)
            return key;
    }
}

// layout.c
void *records_take(size_t size); // Zeros, or NULL. The caller holds the lock of the space.
void keyed_covers_all(void) __attribute__((weak));

// space.c
void space_lock(void);
void space_unlock(void);
// Offsets for small objects, in memory that has every alias; 0 if there are none.
uintptr_t space_take(unsigned zone, size_t size, size_t alignment);
void space_speed_up(unsigned zone);
void space_relock(void);
bool space_has_secrets(void);
// These three go round a fork. The first needs the domains open if there are secrets.
void space_copy(void);
void space_drop_copy(void);
bool space_adopt_copy(void); // Returns whether there was one.
bool space_holds(uintptr_t address);

// small.c and large.c. The results are zeroed, or NULL.
void *small_allocate(unsigned zone, size_t alignment, size_t size);
bool small_free(struct object object, uintptr_t address); // False if it was not live.
bool small_resize(struct object object, size_t size);
void small_lock_all(void);
void small_unlock_all(void);
void *large_allocate(unsigned zone, size_t alignment, size_t size);
bool large_free(struct object object, uintptr_t address);
void *large_resize(struct object object, size_t size);
void large_fill_shadow(struct object object, uintptr_t address);
void large_relock(void);

// objects.c
void *keyed_allocate(unsigned zone, size_t alignment, size_t size);
void keyed_free(void *pointer);
void *keyed_reallocate(void *pointer, size_t size);
size_t keyed_size_of(void *pointer);

// forks.c
void forks_start(void);
bool forks_mend(uintptr_t address);

// checks.c and `check.S`. What `rewriter/src/checks/emit.rs` says of an access:
enum { WRITES = 1, MAY_PASS_END = 2 };
void keyed_check_entry(void);
extern const char keyed_log_trap[];
void keyed_log_by_trap(const void *violation);
void check_slowly(uintptr_t address, size_t size, unsigned how, uintptr_t instruction);

// reports.c
struct heap_violation {
    uintptr_t address;
    size_t size; // 0 if it was freed.
    bool wrote;
    uintptr_t instruction; // 0 for the first one outside the runtime, among the callers.
};
void report_violation(const struct heap_violation *violation);

// origins.c
void origins_add_files(void);

#pragma GCC visibility pop
