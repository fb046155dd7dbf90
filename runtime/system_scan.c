// Finds WRPKRU and XRSTOR sequences. Every start-up reads all of libc's code through this.
#include "system.h"

#include <emmintrin.h>

enum { ESCAPE = 0x0f, WRPKRU_GROUP = 0x01, WRPKRU_LAST = 0xef, XRSTOR_GROUP = 0xae, BLOCK = 64 };

bool is_wrpkru(const uint8_t *sequence) {
    return sequence[1] == WRPKRU_GROUP;
}

static bool is_sequence(const uint8_t *at) {
    if (at[0] != ESCAPE)
        return false;
    if (is_wrpkru(at))
        return at[2] == WRPKRU_LAST;
    // `0F AE /5` is XRSTOR with a memory operand, and LFENCE with a register.
    return at[1] == XRSTOR_GROUP && (at[2] >> 3 & 7) == 5 && at[2] >> 6 != 3;
}

static __m128i equal(const uint8_t *at, uint8_t byte) {
    return _mm_cmpeq_epi8(_mm_loadu_si128((const __m128i *)at), _mm_set1_epi8((char)byte));
}

// Whether the first two bytes of either sequence start in a block, which is rare.
static bool has_candidate(const uint8_t *block) {
    __m128i found = _mm_setzero_si128();
#pragma GCC unroll 4
    for (size_t offset = 0; offset < BLOCK; offset += sizeof found) {
        const uint8_t *at = block + offset;
        found |= equal(at, ESCAPE) & (equal(at + 1, WRPKRU_GROUP) | equal(at + 1, XRSTOR_GROUP));
    }
    return _mm_movemask_epi8(found);
}

const uint8_t *find_sequence(const uint8_t *start, const uint8_t *end) {
    for (const uint8_t *block = start; end - block >= SEQUENCE_SIZE; block += BLOCK) {
        if (end - block > BLOCK && !has_candidate(block))
            continue;
        for (const uint8_t *at = block; at < block + BLOCK && end - at >= SEQUENCE_SIZE; at++)
            if (is_sequence(at))
                return at;
    }
    return NULL;
}
