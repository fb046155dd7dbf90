// The program's heap. Objects with different fates never share a page, and nothing that the
// allocator relies on lies among them. All of this runs with the program's rights.
#pragma once

#include "walk.h"

#pragma GCC visibility push(hidden)

enum { ARENA_CLASSES = 264 };

// One for all that is lent, one for all that is withheld, and one for each doubtful site.
struct arena {
    struct slab *with_room[ARENA_CLASSES];
    struct slab *slabs;
    const struct frame *site; // The end of a doubtful site's chain.
    bool is_open;
};

extern struct arena *lent_arena, *withheld_arena;
extern struct bytes arenas_space;

// arenas.c
void arenas_start(void);
struct arena *arena_make(void); // NULL if there are too many.
struct arena *arena_at(uintptr_t address);
void arena_open(struct arena *arena);
// Lends the object's site from now on, if that is doubtful.
void arenas_hand_over(uintptr_t address);
// Without a key: gives all but the open arenas this protection. Returns whether that worked.
bool arenas_protect(int protection);

enum { UNIT = 64 << 10, MOST_SLOTS = UNIT / 16 };

// A run of units with objects of one size.
struct slab {
    uintptr_t start;
    size_t size;
    size_t object_size;
    struct arena *arena;
    struct slab *next_with_room;
    struct slab *next_in_arena;
    uint16_t class;
    uint16_t slot_count;
    bool is_clean;      // It has one object, and all of that is zeros.
    uint64_t with_room; // A bit for each word of `free_slots` that is not 0.
    uint64_t free_slots[];
};

struct slab *slab_make(struct arena *arena, size_t object_size);
struct slab *slab_at(uintptr_t address);

// objects.c
void objects_start(void);
void *object_allocate(struct arena *arena, size_t alignment, size_t size, bool zeroed);
void object_free(void *object);
size_t object_size(const void *object);

// sites.c. For the allocation that the walk's calls make.
const struct site *site_of(struct walk *walk);

// allocator.c
void sandbox_allocator_start(void);

#pragma GCC visibility pop
