// What the files that make the system's libc and ld.so safe share.
#pragma once

#include "runtime.h"

#pragma GCC visibility push(hidden)

enum { SEQUENCE_SIZE = 3, GUARDED_XRSTOR_SIZE = 12, LONGEST_PATCH = 14 };

// Executable pages of one file.
struct code {
    const char *file;
    uintptr_t bias;
    const uint8_t *start;
    const uint8_t *spare; // From here on, the last page holds nothing of the segment's.
    const uint8_t *end;
};

static inline uintptr_t round_down(uintptr_t address, uintptr_t alignment) {
    return address / alignment * alignment;
}

static inline uintptr_t round_up(uintptr_t address, uintptr_t alignment) {
    return round_down(address + alignment - 1, alignment);
}

// system.c
// Visits the code of libc and of ld.so, with signals blocked.
void system_each_code(void (*visit)(const struct code *));
bool is_guarded(const struct code *code, const uint8_t *sequence);

// system_scan.c
// The first WRPKRU or XRSTOR sequence that lies wholly in the range, or NULL.
const uint8_t *find_sequence(const uint8_t *start, const uint8_t *end);
bool is_wrpkru(const uint8_t *sequence);

// system_patches.c. Each returns NULL, or why the sequence is still there.
const char *patch_wrpkru(const struct code *code, const uint8_t *sequence);
const char *patch_xrstor(const struct code *code, const uint8_t *sequence);
const char *patch_with_call(const struct code *code, const uint8_t *at, size_t size,
                            const void *target);

// system_writes.c
// Another thread sees all of the new bytes or none. Returns false if the kernel allows no way.
bool write_code(const uint8_t *at, const uint8_t *bytes, size_t size);

// system_gates.S
void checked_wrpkru(void);
void checked_xrstor(void);
void change_other_keys(uint32_t keep, uint32_t set);
extern const uint8_t guarded_xrstor[GUARDED_XRSTOR_SIZE];

#pragma GCC visibility pop
