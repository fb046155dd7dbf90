// The entries of the configuration that only workloads have.
#pragma once

#include "../config.h"

enum source_kind {
    SOURCE_GLOB,         // Files whose path matches `text`.
    SOURCE_FILE,         // The file with this device, inode and time of birth.
    SOURCE_ENVIRONMENT,  // The variable named `text`.
    SOURCE_INPUT,        // Standard input.
    SOURCE_RANDOM,       // The kernel's random bytes.
    SOURCE_VARIABLE,     // An image, an offset and a size.
    SOURCE_THREAD_LOCAL, // Likewise.
    SOURCE_VALUE,        // The bytes that `text` spells in hexadecimal, wherever they turn up.
    SOURCE_KEY_FILES,    // Files that hold a private key.
};

struct source {
    enum source_kind kind;
    bool is_public;
    bool was_read;
    unsigned number; // Of the option that it stands for.
    uint64_t numbers[3];
    const char *text;
    struct source *next;
};

// Whose rights its code has. A library that a sandboxed one needs has those of its caller.
enum side { SIDE_PROGRAM, SIDE_SANDBOXED, SIDE_CALLERS };

struct image_settings {
    enum side side;
    struct span {
        uint64_t start;
        uint64_t end;
        struct span *next;
    } * stubs;           // The PLT. NULL if the file does not say where that is.
    struct span *picked; // Slots that an IFUNC fills.
    struct span *copies; // Masked code, and its table of `mask_origin`.
    uint64_t origins;
    uint64_t origin_count;
    bool is_static; // Then nothing but an IFUNC gives it a PLT.
    uint64_t thread_local_id;
    uint64_t thread_local_size;
};

// Pages of variables that move to masked memory at start-up, when `slot` gets their alias.
struct shares {
    unsigned image;
    uint64_t start;
    uint64_t end;
    uint64_t slot;
    struct shares *next;
};

struct settings {
    struct shares *shares; // Those that have not moved yet.
    struct source *sources;
    struct source *system_names; // How the names of the C library's files start.
    struct image_settings images[MOST_IMAGES];
    const char *launcher;
    bool follows_values;
    bool names_memory; // Some source is a variable, or part of the environment.
    bool checks_leaks;
    bool is_masked;
    unsigned runtime;  // The image of harden's, or 0.
    uint64_t own_call; // Where its own system calls return to, or 0 if that is not known.
};

extern struct settings settings;

#define EACH_SOURCE(source)                                                                        \
    for (struct source * (source) = settings.sources; (source); (source) = (source)->next)

bool spans_hold(const struct span *spans, uint64_t offset);
// `source` may be NULL.
void source_was_read(struct source *source);
