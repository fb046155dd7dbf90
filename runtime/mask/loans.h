// The kernel cannot use an alias. So a call of the C library is *lent* plain copies of the masked
// bytes that its arguments name, and what it writes to them is masked when it returns.
#pragma once

#include "mask.h"

#include <stdarg.h>

#pragma GCC visibility push(hidden)

enum { MOST_ARGUMENTS = 6 };

#define OLDEST_VERSION "GLIBC_2.2.5"

// What a function does with the bytes.
enum use {
    UNUSED,
    READ,
    WRITTEN, // All of them, unless it returns -1.
    CHANGED,
    FILLED, // As many units as it returns.
    LINE,   // A string, unless it returns NULL.
    KEPT,   // Their address matters, so they lose their masks where they are.
    TAKEN,  // Likewise, and what they held is of no use.
    PAGED,  // It acts on their pages.
};

// How many units there are.
enum extent {
    ONE,
    BY_SIZE, // As an argument says.
    BY_INT,
    BY_PRODUCT, // An argument is the unit, and the next one the count.
    BY_POINTER, // An argument points to a `socklen_t`.
    BY_BITS,
    BY_REQUEST, // As `ioctl`, `fcntl` and `prctl` have it.
    BY_COMMAND,
    BY_OPTION,
    STRING,
    // These hold pointers, so they may name masked bytes without being masked.
    STRINGS,
    IO_VECTOR,
    IO_MESSAGE,
    IO_MESSAGES,
};

struct shape {
    uint8_t use;
    uint8_t extent;
    uint8_t argument;
    uint16_t unit;
};

typedef long any_function(long, long, long, long, long, long);

// loans.c
long loans_call(any_function *function, const struct shape *shapes, long *arguments);

// reads.c. Does the work of `fgets` or `fread`, if `shape` is that of their first argument and it
// can.
bool reads_try(struct shape shape, const long *arguments, long *result);

// extents.c. False if the arguments give no size, so that the call fails or faults by itself.
bool extent_of(struct shape shape, const long *arguments, const void *bytes, size_t *unit,
               size_t *count);

struct loan {
    struct loan *older;
    char *alias; // NULL for scratch memory.
    size_t size;
    size_t skipped;         // What the call fills before it comes to these bytes.
    const unsigned *filled; // What it has filled, if its result does not say so.
    enum use use;
    bool is_mapping;
    _Alignas(max_align_t) char bytes[];
};

// The loans of one call. They lie in `space` while that lasts, and then in pages of their own.
struct lender {
    char *space;
    size_t room;
    struct loan *newest;
};

// The size of `space`. An ordinary stack gets none.
static inline size_t lender_room(void) {
    enum { ROOM = 36 << 10 };
    return is_on_protected_stack((uintptr_t)__builtin_frame_address(0)) ? ROOM : 0;
}

// lender.c. Bytes that are ordinary, or closed to the caller, are returned as they are.
void *lend(struct lender *lender, void *bytes, size_t size, enum use use);
// Protected memory that lasts as long as the loans.
void *lend_scratch(struct lender *lender, size_t size);
// `filled` counts bytes. Returns the result, as an alias if it points into a loan.
long lender_finish(struct lender *lender, long result, size_t filled);

// formats.c. False if the format cannot be followed, and is to be used with `given` as it is.
bool lend_format(struct lender *lender, const char **format, va_list given, va_list lent);

// wrappers.c
void wrappers_each(void (*add)(void *target, void *stand_in, bool is_masked));
// prints.c
void prints_each(void (*add)(void *target, void *stand_in, bool is_masked));

// waits.c
int mask_once(int *control, void (*start)(void));
long mask_futex(uint32_t *word, int operation, uint32_t value, const void *time, void *other,
                uint32_t bits);

#pragma GCC visibility pop
