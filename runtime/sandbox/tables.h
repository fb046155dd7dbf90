// The sandbox's plan as the runtime reads it. `src/sandbox.rs` writes these structures.
#pragma once

#include <stdint.h>

#define SANDBOX_NOTE_FORMAT "harden-sandbox 1 at %lx"

// Followed by that many of each, in this order.
struct sandbox_tables {
    uint32_t fact_count;
    uint32_t variable_count;
    uint32_t entry_count;
    uint32_t library_count;
    uint32_t first_gate; // The number of the first entry's.
    uint8_t closes_stacks;
    uint8_t closes_mappings;
    uint8_t unused[2];
};

// What is known of the program's code, sorted by key. A *file* is the start of its build ID, or
// else the hash of its name. A *place* is a file mixed with a return address in it. A key is a
// subject mixed with a file, a place, or each place of a chain of calls and then 0 if the chain
// ends there.
struct fact {
    uint64_t key;
    uint64_t value;
};

enum subject {
    ABOUT_CHAIN = 1, // What becomes of the objects that it allocates.
    ABOUT_CALL,      // It ran in a workload.
    ABOUT_ARGUMENTS, // Of a place, how many bytes it passes on the stack. Of a file, that all say
                     // so.
};

enum fate {
    FATE_UNDECIDED = 1, // The next call tells.
    FATE_LENT,
    FATE_WITHHELD,
    FATE_DOUBTFUL, // Withheld until the program hands one over.
};

// Bytes that are lent while the code between two addresses has a frame. Sorted by file and start.
struct variable {
    uint64_t file;
    uint32_t start;
    uint32_t end;
    int32_t low; // From the caller's stack pointer. What lies below the frame is not meant.
    int32_t high;
};

enum { ARGUMENTS = 12, REGISTER_ARGUMENTS = 6, FIELDS = 32 };

// What a function of the library did with its arguments in the trace, with a bit for each.
struct entry {
    uint16_t followed;
    uint16_t unknown;             // It never got a pointer to the stack there.
    uint16_t next_is_taken;       // The argument after it is one of its own.
    uint16_t leaves_it_to_caller; // Its code does not tell how many stack arguments it takes.
    uint32_t fields[ARGUMENTS];   // The words behind each argument that it followed too.
};

// One that runs with the sandbox's rights. Those with gates come first.
struct library {
    uint32_t image; // 0 if it is only needed by one that has gates.
    char soname[60];
};

static inline uint64_t mix(uint64_t hash, uint64_t number) {
    hash = (hash ^ number) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 29;
}
