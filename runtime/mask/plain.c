// Takes the masks off bytes where they lie: their data share becomes their value, and their mask
// share zero. Masked code still reads them rightly, and their real address serves everyone else.
#include "access.h"

enum { WORD = sizeof(uint64_t), MOST_FOLDED = 64 * WORD };

static volatile uint64_t *data_word(uintptr_t alias) {
    return (uint64_t *)((alias + MASK_BASE) / WORD * WORD);
}

static volatile uint64_t *mask_word(uintptr_t alias) {
    return data_word(alias) + MASK_DISTANCE / WORD;
}

// The bits of the word at `word` that lie between the two.
static uint64_t bits_within(uintptr_t word, uintptr_t start, uintptr_t end) {
    uint64_t from_start = word < start ? ~0UL << 8 * (start - word) : ~0UL;
    return end - word < WORD ? from_start & ~(~0UL << 8 * (end - word)) : from_start;
}

uint64_t mask_fold(uintptr_t alias, size_t size) {
    uint64_t were_plain = 0;
    uintptr_t word = alias / WORD * WORD;
    for (unsigned i = 0; word < alias + size; i++, word += WORD) {
        uint64_t mask = *mask_word(word), removed = mask & bits_within(word, alias, alias + size);
        were_plain |= (uint64_t)!mask << i;
        if (!removed)
            continue;
        *data_word(word) ^= removed;
        *mask_word(word) = mask ^ removed;
    }
    return were_plain;
}

static bool is_plain(uintptr_t alias, size_t size) {
    uint64_t masks = 0;
    for (uintptr_t word = alias; word < alias + size; word += WORD)
        masks |= *mask_word(word);
    return !masks;
}

void *mask_make_plain(uintptr_t alias, size_t size) {
    if (is_plain(alias, size))
        return (void *)(alias + MASK_BASE);
    unsigned long signals = mask_block_signals();
    for (size_t done = 0, part; done < size; done += part) {
        part = size - done < MOST_FOLDED ? size - done : MOST_FOLDED;
        mask_lock(alias + done, part);
        mask_fold(alias + done, part);
        mask_unlock(alias + done, part);
    }
    mask_restore_signals(signals);
    return (void *)(alias + MASK_BASE);
}
