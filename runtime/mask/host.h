// What the files that host masked code share among themselves.
#pragma once

#include "offsets.h"

#include "mask.h"

#include <link.h>

#pragma GCC visibility push(hidden)

enum { MOST_VARIABLE_RANGES = 512 };

struct masked_file {
    uintptr_t bias;
    const struct mask_image *image; // NULL once it is unloaded.
    struct span copies;
};

struct target {
    uintptr_t from; // 0 where a search ends.
    intptr_t to;    // Where to jump; or, inverted, an address above a byte that is a level or 0.
};

struct moved_variables {
    struct span home; // Empty once its file is unloaded.
    char *shares;
};

// Read-only but while files come and go, so that a stray write cannot redirect a call.
struct __attribute__((aligned(PAGE))) masking {
    struct target *targets;
    uint32_t target_mask; // For an offset in bytes.
    const char *is_single_threaded;
    intptr_t errno_offset; // From the thread pointer.
    struct {
        uintptr_t start, end;
    } code[MOST_IMAGES + 1]; // Of each file, up to a start of 0.
    struct masked_file files[MOST_IMAGES];
    unsigned file_count;
    struct moved_variables variables[MOST_VARIABLE_RANGES];
    unsigned variable_count;
};

extern struct masking masking;
extern uint8_t mask_generator;
extern unsigned mask_forks;

// calls.S and entries.S
extern const char mask_link_call[], mask_link_jump[], mask_link_keeping[], mask_link_stop[];
// fresh.S
extern const char mask_fresh_aes[], mask_fresh_xorshift[], mask_fresh_rdrand[];

// generators.c
void generators_start(unsigned generator);
const void *generator_link(void);
void generator_seed(void);

// targets.c
void targets_start(size_t expected);
void targets_add(const struct masked_file *file);
void targets_remove(const struct masked_file *file);

// variables.c
void variables_move(const struct dl_phdr_info *file, const struct mask_image *image);
void variables_drop(const struct masked_file *file);
void variables_lock(void);

// origins.c
void origins_forget(const struct masked_file *file);
_Noreturn void mask_stop(unsigned cause, uintptr_t address);

#pragma GCC visibility pop
