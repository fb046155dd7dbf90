#include "key_files.h"

#include "../shadow.h"
#include "../system.h"

#include <string.h>
#include <unistd.h>

enum { LARGEST_KEY_FILE = 64 << 10, SEQUENCE = 0x30, INTEGER = 2, OCTETS = 4, LONG_FORM = 0x80 };

static char text[LARGEST_KEY_FILE];

// 0 if it is larger than a key's.
static size_t load(int file) {
    long size = SYSTEM_CALL(pread64, file, text, sizeof text, 0);
    return size > 0 && size < LARGEST_KEY_FILE ? size : 0;
}

static bool contains(const char *start, const char *end, const char *words) {
    for (size_t length = strlen(words); start + length <= end; start++)
        if (!memcmp(start, words, length))
            return true;
    return false;
}

// PKCS #1, PKCS #8 and SEC 1 are each one sequence, which starts with a version of 0 or 1.
static bool is_der_key(const uint8_t *bytes, size_t size) {
    if (size < 32 || bytes[0] != SEQUENCE || bytes[1] > LONG_FORM + 2)
        return false;
    const uint8_t *next = bytes + 2 + (bytes[1] > LONG_FORM ? bytes[1] - LONG_FORM : 0);
    return next[0] == INTEGER && next[1] == 1 && next[2] <= 1 &&
           (next[3] == SEQUENCE || next[3] == INTEGER || next[3] == OCTETS);
}

bool key_files_holds_key(int file) {
    size_t size = load(file);
    return contains(text, text + size, "PRIVATE KEY-----") ||
           is_der_key((const uint8_t *)text, size);
}

void key_files_clear_armour(int file, uintptr_t start, size_t size) {
    static char seen[LARGEST_KEY_FILE];
    const char *end = text + load(file);
    long offset = SYSTEM_CALL(lseek, file, 0, SEEK_CUR) - (long)size;
    if (offset < 0 || offset + (long)size > end - text ||
        !dr_safe_read((void *)start, size, seen, NULL) || memcmp(seen, text + offset, size) != 0 ||
        !contains(text, end, "PRIVATE KEY-----"))
        return;
    bool in_key = false;
    for (const char *line = text, *stop; line < end; line = stop + 1) {
        for (stop = line; stop < end && *stop != '\n';)
            stop++;
        bool is_armour = contains(line, stop, "-----");
        if (is_armour)
            in_key = contains(line, stop, "BEGIN") && contains(line, stop, "PRIVATE");
        for (const char *at = line; at <= stop; at++) {
            size_t index = at - text - offset;
            if (index < size && (is_armour || !in_key || at == stop || *at == '\r' || *at == '='))
                *shadow_tags(start + index) = 0;
        }
    }
}
