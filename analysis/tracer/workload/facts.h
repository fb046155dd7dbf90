// The line to harden, whose other end is `analysis/src/trace/workload/session.rs`.
//
// It is one socket, opened at the start and inherited by forks. Each new fact is sent before the
// next system call and stands for itself. So a process that changes its root or its user, or is
// killed, loses nothing, and no secret ever lies in a file.
#pragma once

#include "../thread.h"

// A fact is a word that holds its kind and its length, and that many words. `facts.rs` reads them.
enum fact {
    FACT_FILE,         // An image's key, its role, and its path.
    FACT_BLOCK,        // Place, length.
    FACT_CALL,         // Place, place or 0.
    FACT_INDIRECT,     // Place, place.
    FACT_COST,         // Place, calls, accesses.
    FACT_WORKER,       // Place.
    FACT_REACH,        // Place, place or 0.
    FACT_HELD,         // Marks, holder.
    FACT_TOUCH,        // A count, that many places, holder.
    FACT_OUTLET,       // Destination, whether a copy, bytes, places.
    FACT_READ,         // A source's number.
    FACT_VALUE,        // A secret's bytes, for a second run to look for.
    FACT_POOL,         // A function, its size argument, and the holder that it seems to hand out.
    FACT_ARENA,        // A function, and the holder of which it did hand out a piece.
    FACT_NO_POOL,      // A function that turned out to be no plain allocator.
    FACT_LEAK,         // Place, kind of memory, share, and a change in the count of repeats.
    FACT_CHECKED,      // Secret writes, and values that the history dropped.
    FACT_HANDLER,      // Places.
    FACT_LENT,         // A holder that sandboxed code touched.
    FACT_WAY,          // An exported function, an argument, and what became of it.
    FACT_SHARED_FRAME, // The place of a frame that another thread's sandboxed code touched.
};

// Connects, and reads the configuration.
void facts_start(const char *socket_path);

void fact_begin(enum fact kind);
void fact_word(uint64_t number);
// One to a word.
void fact_bytes(const void *bytes, size_t size);
void fact_send(enum fact kind, const uint64_t *words, unsigned count);
#define FACT(kind, ...)                                                                            \
    fact_send(kind, (uint64_t[]){__VA_ARGS__}, sizeof(uint64_t[]){__VA_ARGS__} / sizeof(uint64_t))
// Sends it unless it was sent before. `second` may be NULL.
void fact_pair(enum fact kind, const struct instruction *first, const struct instruction *second);

void facts_flush(void);

// Names an image in a way that is the same in every process.
void facts_name_image(unsigned image, bool is_configured);
uint64_t fact_place(unsigned image, uint64_t offset);

static inline uint64_t place_of(const struct instruction *at) {
    return at ? fact_place(at->image, at->offset) : 0;
}

static inline uint64_t hash_step(uint64_t hash, uint64_t number) {
    hash = (hash ^ number) * 0x9e3779b97f4a7c15ULL;
    return (hash ^ hash >> 29) | 1ULL << 63;
}
