// Checks the ranges that are given to the C library's functions for memory and strings.
#include "ranges.h"

#include <strings.h>

#define COPIES(name)                                                                               \
    FORTIFIED(void *, name, (void *to, const void *from, size_t size), (to, from, size),           \
              (writes(to, size), reads(from, size)))
COPIES(memcpy)
COPIES(memmove)
COPIES(mempcpy)

FORTIFIED(void *, memset, (void *to, int byte, size_t size), (to, byte, size), writes(to, size))
FORTIFIED(void, explicit_bzero, (void *to, size_t size), (to, size), writes(to, size))
CHECKED(void, bzero, (void *to, size_t size), (to, size), writes(to, size))
CHECKED(void, bcopy, (const void *from, void *to, size_t size), (from, to, size),
        (writes(to, size), reads(from, size)))

#define COMPARES(name)                                                                             \
    CHECKED(int, name, (const void *one, const void *other, size_t size), (one, other, size),      \
            (reads(one, size), reads(other, size)))
COMPARES(memcmp)
COMPARES(bcmp)

CHECKED(void *, memrchr, (const void *bytes, int byte, size_t size), (bytes, byte, size),
        reads(bytes, size))
CHECKED(void *, memmem, (const void *bytes, size_t size, const void *part, size_t length),
        (bytes, size, part, length), (reads(bytes, size), reads(part, length)))

// A search may be given more than there is, and reads only up to what it finds.
STAND_IN(void *, memchr, (const void *bytes, int byte, size_t size)) {
    reads(bytes, size > 0);
    char *found = memchr(bytes, byte, size);
    reads(bytes, found ? (size_t)(found + 1 - (const char *)bytes) : size);
    return found;
}

STAND_IN(char *, strchrnul, (const char *text, int byte)) {
    reads(text, 1);
    char *found = strchrnul(text, byte);
    reads(text, found + 1 - text);
    return found;
}

STAND_IN(char *, strchr, (const char *text, int byte)) {
    char *found = harden_checked_strchrnul(text, byte);
    return *found == (char)byte ? found : NULL;
}

STAND_IN(char *, strstr, (const char *text, const char *part)) {
    reads(text, 1);
    size_t length = reads_text(part, PTRDIFF_MAX);
    char *found = strstr(text, part);
    found ? reads(text, found + length - text) : reads_string(text);
    return found;
}

#define SPANS(name)                                                                                \
    STAND_IN(size_t, name, (const char *text, const char *set)) {                                  \
        reads(text, 1), reads_string(set);                                                         \
        size_t length = name(text, set);                                                           \
        reads(text, length + 1);                                                                   \
        return length;                                                                             \
    }
SPANS(strspn)
SPANS(strcspn)

STAND_IN(char *, strpbrk, (const char *text, const char *set)) {
    text += harden_checked_strcspn(text, set);
    return *text ? (char *)text : NULL;
}

STAND_IN(size_t, strlen, (const char *text)) {
    reads(text, 1);
    size_t length = strlen(text);
    reads(text, length + 1);
    return length;
}

STAND_IN(size_t, strnlen, (const char *text, size_t most)) {
    return reads_text(text, most);
}

// The bytes that are left of an object, or more than any has if this is no keyed address.
static size_t room_at(const char *text) {
    uintptr_t address = (uintptr_t)text;
    struct object object = is_keyed(address) ? object_at(address) : (struct object){0};
    return object.slab ? object_start(object) + padded_size(object_size(object)) - address
                       : PTRDIFF_MAX;
}

// A comparison ends at the first difference, so it reads too far only if there is none in time.
static void compares(const char *one, const char *other, size_t most,
                     __typeof__(&strncmp) compare) {
    reads(one, most > 0), reads(other, most > 0);
    if (!is_keyed((uintptr_t)one) && !is_keyed((uintptr_t)other))
        return;
    size_t first = room_at(one), second = room_at(other), room = first < second ? first : second;
    const char *shorter = first < second ? one : other;
    if (room < most && room && shorter[room - 1] && !compare(one, other, room) &&
        strnlen(shorter, room) == room)
        reads(shorter, room + 1);
}

CHECKED(int, strcmp, (const char *one, const char *other), (one, other),
        compares(one, other, PTRDIFF_MAX, strncmp))
CHECKED(int, strcasecmp, (const char *one, const char *other), (one, other),
        compares(one, other, PTRDIFF_MAX, strncasecmp))
CHECKED(int, strncmp, (const char *one, const char *other, size_t most), (one, other, most),
        compares(one, other, most, strncmp))
CHECKED(int, strncasecmp, (const char *one, const char *other, size_t most), (one, other, most),
        compares(one, other, most, strncasecmp))
CHECKED(int, strcoll, (const char *one, const char *other), (one, other),
        (reads_string(one), reads_string(other)))
CHECKED(char *, strrchr, (const char *text, int byte), (text, byte), reads_string(text))
CHECKED(char *, strdup, (const char *text), (text), reads_string(text))
CHECKED(char *, strndup, (const char *text, size_t most), (text, most), reads_text(text, most))

#define COPIES_TEXT(name)                                                                          \
    FORTIFIED(char *, name, (char *to, const char *from), (to, from),                              \
              writes(to, reads_text(from, PTRDIFF_MAX) + 1))
COPIES_TEXT(strcpy)
COPIES_TEXT(stpcpy)

#define FILLS_TEXT(name)                                                                           \
    FORTIFIED(char *, name, (char *to, const char *from, size_t size), (to, from, size),           \
              (writes(to, size), reads_text(from, size)))
FILLS_TEXT(strncpy)
FILLS_TEXT(stpncpy)

FORTIFIED(char *, strcat, (char *to, const char *from), (to, from),
          writes(to, reads_text(to, PTRDIFF_MAX) + reads_text(from, PTRDIFF_MAX) + 1))
FORTIFIED(char *, strncat, (char *to, const char *from, size_t most), (to, from, most),
          writes(to, reads_text(to, PTRDIFF_MAX) + reads_text(from, most) + 1))

#define COPIES_WIDE(name)                                                                          \
    FORTIFIED(wchar_t *, name, (wchar_t * to, const wchar_t *from, size_t count),                  \
              (to, from, count),                                                                   \
              (writes(to, product(count, sizeof *to)), reads(from, product(count, sizeof *to))))
COPIES_WIDE(wmemcpy)
COPIES_WIDE(wmemmove)

FORTIFIED(wchar_t *, wmemset, (wchar_t * to, wchar_t value, size_t count), (to, value, count),
          writes(to, product(count, sizeof *to)))
FORTIFIED(wchar_t *, wcscpy, (wchar_t * to, const wchar_t *from), (to, from),
          writes(to, (reads_wide(from) + 1) * sizeof *to))

STAND_IN(size_t, wcslen, (const wchar_t *text)) {
    return reads_wide(text);
}
