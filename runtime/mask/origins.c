// Leads from masked code back to the instructions that it stands for, which the plan and people
// know.
#include "../faults.h"
#include "host.h"

enum { RECENT_BITS = 10 };

// Each allocation's walk asks for the same few return addresses. An entry has an address in the
// file above its original, in one word, so threads need no lock.
static uint64_t recent[MOST_IMAGES][1 << RECENT_BITS];

static const struct masked_file *file_of_copy(uintptr_t address) {
    for (unsigned i = 0; i < masking.file_count; i++)
        if (is_within(masking.files[i].copies.start, masking.files[i].copies.size, address))
            return &masking.files[i];
    return NULL;
}

static const struct mask_origin *find_origin(const struct masked_file *file, uint32_t copy) {
    const struct mask_origin *first = (const void *)(file->bias + file->image->origins);
    for (uint32_t count = file->image->origin_count; count > 1; count -= count / 2)
        if (first[count / 2].copy <= copy)
            first += count / 2;
    return first;
}

uintptr_t mask_origin_of(uintptr_t address) {
    const struct masked_file *file = file_of_copy(address);
    if (!file)
        return address;
    uint32_t copy = address - file->bias;
    uint64_t *entry = &recent[file - masking.files][copy * TARGET_HASH >> (32 - RECENT_BITS)];
    uint64_t found = __atomic_load_n(entry, __ATOMIC_RELAXED);
    if (found >> 32 != copy) {
        found = (uint64_t)copy << 32 | find_origin(file, copy)->original;
        __atomic_store_n(entry, found, __ATOMIC_RELAXED);
    }
    return file->bias + (uint32_t)found;
}

void origins_forget(const struct masked_file *file) {
    memset(recent[file - masking.files], 0, sizeof *recent);
}

bool mask_is_half_done(uintptr_t instruction) {
    const struct masked_file *file = file_of_copy(instruction);
    if (!file)
        return mask_is_in_helper(instruction);
    const struct mask_origin *origin = find_origin(file, instruction - file->bias);
    return file->bias + origin->copy != instruction;
}

#define WITHOUT "; harden without --mask"

void mask_stop(unsigned cause, uintptr_t address) {
    char place[CODE_NAME_SIZE];
    name_code(address, place);
    switch (cause) {
    case MASK_STOP_INSTRUCTION:
        stop_running("the instruction at %s cannot work on masked memory" WITHOUT, place);
    case MASK_STOP_JUMP:
        stop_running("the jump at %s leads to code that has no masked copy" WITHOUT, place);
    case STOP_NO_COPY:
        stop_running("the code at %s was called, and has no masked copy" WITHOUT, place);
    case MASK_STOP_SYSTEM_CALL:
    case STOP_BAD_ADDRESS:
        stop_running("the call at %s gave the kernel masked memory, or a bad address" WITHOUT,
                     place);
    case STOP_OFF_STACK:
        stop_running("masked code was called on a coroutine's stack, from %s" WITHOUT, place);
    case STOP_COROUTINE:
        stop_running("masked code cannot run coroutines, as the call at %s asks" WITHOUT, place);
    default:
        stop_running("RDRAND keeps failing; harden with another --mask-generator");
    }
}
