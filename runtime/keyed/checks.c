// Judges an access by the allocator's records. Checked code may have any vector register in use.
#ifndef __clang__
#pragma GCC target("general-regs-only")
#endif

#include "keyed.h"

// Hand-written code reads whole blocks of this size, which cannot cross a page.
enum { BLOCK = 64 };

static bool holds(struct object object, uintptr_t address, size_t size, uintptr_t alignment) {
    if (!object.slab || !object_is_live(object))
        return false;
    uintptr_t first = object_start(object), start = first & -alignment;
    uintptr_t end = (first + padded_size(object_size(object)) + alignment - 1) & -alignment;
    return address >= start && address < end && size <= end - address;
}

static bool is_within_blocks(uintptr_t address, size_t size) {
    for (uintptr_t at = address & -BLOCK; at < (address & -BLOCK) + BLOCK; at += GRANULE)
        if (holds(object_at(at), address, size, BLOCK))
            return true;
    return false;
}

void check_slowly(uintptr_t address, size_t size, unsigned how, uintptr_t instruction) {
    // The program may have a mapping of its own among the aliases.
    if (!size || !is_keyed(address) || !keyed.is_used[key_of(address)])
        return;
    struct object object = object_at(address);
    if (holds(object, address, size, GRANULE)) {
        if (instruction && !object.slab->reciprocal) {
            large_fill_shadow(object, address);
            large_fill_shadow(object, address + size - 1);
        }
        return;
    }
    if (how & MAY_PASS_END && address % GRANULE == 0 && is_within_blocks(address, size))
        return;
    struct heap_violation violation = {address, size, how & WRITES, instruction};
    if (sealed.log_name && instruction)
        keyed_log_by_trap(&violation);
    else
        report_violation(&violation);
}
