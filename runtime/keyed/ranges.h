// For the stand-ins of the C library's functions. A checked file imports `harden_checked_NAME` in
// place of each NAME that the runtime defines so.
#pragma once

#undef _FORTIFY_SOURCE
#include "keyed.h"

#include <string.h>
#include <wchar.h>

static inline void check(const void *start, size_t size, unsigned how) {
    uintptr_t address = (uintptr_t)start;
    if (!is_keyed(address))
        return;
    const uint8_t *shadow = keyed.shadow + offset_of(address) / GRANULE;
    size_t last = (address % GRANULE + size - 1) / GRANULE;
    uint8_t key = key_of(address);
    if (size > 3 * GRANULE || last > 2 || shadow[0] != key || shadow[last] != key ||
        shadow[last / 2] != key)
        check_slowly(address, size, how, 0);
}

static inline void reads(const void *start, size_t size) {
    check(start, size, 0);
}

static inline void writes(const void *start, size_t size) {
    check(start, size, WRITES);
}

static inline size_t product(size_t count, size_t size) {
    size_t total;
    return __builtin_mul_overflow(count, size, &total) ? SIZE_MAX : total;
}

// A string's length, up to `most`. The first byte comes first, since a freed one may be unmapped.
static inline size_t reads_text(const char *text, size_t most) {
    reads(text, most > 0);
    size_t length = strnlen(text, most);
    reads(text, length + (length < most));
    return length;
}

static inline void reads_string(const char *text) {
    if (is_keyed((uintptr_t)text))
        reads_text(text, PTRDIFF_MAX);
}

static inline size_t reads_wide(const wchar_t *text) {
    reads(text, sizeof *text);
    size_t length = wcslen(text);
    reads(text, (length + 1) * sizeof *text);
    return length;
}

#define LIST(...) __VA_ARGS__
#define STAND_IN(type, name, parameters) EXPORT type harden_checked_##name parameters

// Makes the checks, and then goes on to the function.
#define CHECKED(type, name, parameters, arguments, checks)                                         \
    type real_##name parameters __asm__(#name);                                                    \
    STAND_IN(type, name, parameters) {                                                             \
        checks;                                                                                    \
        return real_##name arguments;                                                              \
    }

// Also for its form under _FORTIFY_SOURCE, which takes the room at the destination last.
#define FORTIFIED(type, name, parameters, arguments, checks)                                       \
    CHECKED(type, name, parameters, arguments, checks)                                             \
    CHECKED(type, __##name##_chk, (LIST parameters, size_t room), (LIST arguments, room), checks)
