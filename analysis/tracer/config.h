// What to trace, as written by `analysis/src/trace/config.rs`, and the images that are loaded.
#pragma once

#include "../../runtime/mask/layout.h"

#include <dr_api.h>
#include <stdint.h>

enum role {
    ROLE_PROGRAM,
    ROLE_DOMAIN, // A library that holds secrets.
    ROLE_SYSTEM, // The C library, which allocates for whoever called it.
};

enum { MOST_IMAGES = 1024, MOST_HOOKS = 8192, MOST_RANGES = 256, MOST_SECRET_FILES = 64 };

// Image 0 stands for code outside any file.
struct image {
    char path[MAXIMUM_PATH];
    enum role role;
    uintptr_t start;
    uintptr_t end;
    uintptr_t bias;
};

// A failed call may leave its output length unset.
enum { ARGUMENTS = 12, REGISTER_ARGUMENTS = 6, LARGEST_OUTPUT = 64 << 20 };

// A number known when a hooked function returns: `source`, cut to an int or followed in memory.
struct value {
    enum { FROM_CONSTANT, FROM_ARGUMENT, FROM_RESULT } source;
    enum { AS_IS, AS_INT, LOAD_32, LOAD_64, TEXT_LENGTH } form;
    uint64_t number;
    int32_t plus;
};

enum action {
    ACTION_ALLOCATE,      // `pointer` is a new object of `length` times `extra` bytes.
    ACTION_REALLOCATE,    // The first argument becomes such an object.
    ACTION_FREE,          // The first argument ends.
    ACTION_PUBLIC,        // `length` bytes at `pointer` are public, if `extra` is `expected`.
    ACTION_PUBLIC_RESULT, // The result is public.
    ACTION_WIPE,          // The library wipes the object at `pointer`.
    ACTION_CONNECTION,    // Like ACTION_PUBLIC, but the bytes become connection secrets.
    // The rest are for workloads. Of the first two, `expected` is the source's number.
    ACTION_SECRET,          // On entry, `length` bytes at `pointer` are secret.
    ACTION_SECRET_WRITTEN,  // They are on return.
    ACTION_PUBLIC_ARGUMENT, // They are public on entry and on return.
    ACTION_PRINT,           // `length` times `extra` bytes go to the stream in argument `expected`.
    ACTION_BUFFER,          // It allocates the buffer of the stream in its first argument.
    ACTION_POOL,            // It hands out `length` bytes of an arena.
    ACTION_RESOLVE, // It is an IFUNC resolver, and the next hook is for the function that it picks.
    ACTION_SANDBOXED, // It is a way into the sandbox, and takes the arguments in `expected`.
};

struct hook {
    unsigned image;
    uint64_t offset;
    enum action action;
    struct value pointer;
    struct value length;
    struct value extra;
    uint64_t expected;
    unsigned except_from; // Calls from this image are left alone, unless it is 0.
};

struct config {
    char output[MAXIMUM_PATH];
    struct secret_files {
        char prefix[MAXIMUM_PATH];
        uint8_t tags;
    } secret_files[MOST_SECRET_FILES];
    unsigned secret_file_count;
    struct image images[MOST_IMAGES];
    unsigned image_count;
    struct hook hooks[MOST_HOOKS];
    unsigned hook_count;
    struct range {
        unsigned image;
        uint64_t start;
        uint64_t end;
    } wrappers[MOST_RANGES];
    unsigned wrapper_count;
    unsigned shortest_secret;
};

extern struct config config;

// A configuration is a sequence of fields, each ended by a zero byte, so that paths need no
// quoting.
struct fields {
    const char *next;
    const char *end;
};

const char *config_text(struct fields *fields);
uint64_t config_number(struct fields *fields);

void config_parse(const char *bytes, size_t size);
void config_read(const char *path);
void config_image_loaded(const module_data_t *module);
void config_image_unloaded(const module_data_t *module);
unsigned config_image_at(uintptr_t address);
bool config_is_wrapper(unsigned image, uint64_t offset);
// Whether one of the domain's functions starts here.
bool config_is_function(unsigned image, uint64_t offset);
uint8_t config_file_tags(const char *path);

static inline bool config_hook_is_at(const struct hook *hook, unsigned image, uint64_t offset) {
    return hook->offset == offset && hook->image == image;
}

// The address of an alias's data share. Any other stays as it is.
static inline uintptr_t config_real(uintptr_t address) {
    return (intptr_t)address < 0 ? address + MASK_BASE : address;
}

// Reads at most 8 bytes of the program's, masked or not. Returns false if they cannot be read.
bool config_load(uintptr_t address, size_t size, uint64_t *value);

bool config_has_hook(unsigned image, uint64_t offset);
uint64_t config_evaluate(const struct value *value, const uint64_t *arguments, uint64_t result);
// Of a string in the program's memory, as far as that can be read.
size_t config_text_length(uintptr_t address);
