#include "history.h"

#include "../system.h"
#include "../words.h"

#include <sys/mman.h>

// A bucket is a cache line, and its newest hash comes first. All of them take 256 MB.
enum { WAYS = 8, BUCKET_BITS = 22 };

uint64_t history_dropped;

static uint64_t (*buckets)[WAYS];
static uint64_t key[4];

void history_start(void) {
    buckets = store_reserve(sizeof *buckets << BUCKET_BITS);
    SYSTEM_CALL(madvise, buckets, sizeof *buckets << BUCKET_BITS, MADV_HUGEPAGE);
    if (!proc_has_feature(FEATURE_BMI2) || !proc_avx_enabled())
        fail("the check for leaks needs a processor with AVX and BMI2");
    if (SYSTEM_CALL(getrandom, key, sizeof key, 0) != sizeof key)
        fail("the kernel gives no random bytes");
}

static uint64_t mix(uint64_t a, uint64_t b) {
    unsigned __int128 product = (unsigned __int128)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

bool history_repeats(uintptr_t address, const void *value) {
    const word *halves = value;
    // Memory starts as zeros.
    if (!halves[0] && !halves[1])
        return true;
    uint64_t content = mix(halves[0] ^ key[0], halves[1] ^ key[1]);
    uint64_t place = mix(content ^ key[2], address ^ key[3]);
    uint64_t hash = mix(content ^ key[3], address ^ key[2]) | 1;
    uint64_t *bucket = buckets[place >> (64 - BUCKET_BITS)];
    uint64_t moved = hash;
    for (unsigned i = 0; i < WAYS && moved; i++) {
        uint64_t found = bucket[i];
        bucket[i] = moved;
        if (found == hash)
            return true;
        moved = found;
    }
    history_dropped += moved != 0;
    return false;
}
