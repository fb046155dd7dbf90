// Chooses the keys and maps the shadow. Checked code may run as early as a file's IFUNC resolver,
// so this runs as one too, and makes only raw system calls.
#include "keyed.h"

#include <asm/prctl.h>
#include <sys/mman.h>
#include <sys/random.h>

enum { RECORDS_STEP = 1 << 20, HUGE_PAGE = 2 << 20, FIRST_PLACES = 64 };

#define SHADOW_SIZE (((size_t)1 << KEY_SHIFT) / GRANULE)
#define SLABS_SIZE (((size_t)1 << KEY_SHIFT) / UNIT * sizeof(struct slab *))

struct keyed keyed;
__thread uint64_t keyed_random;

// Lies at the start of the records.
struct extent {
    size_t used;
    size_t mapped;
};

static bool map(uintptr_t start, size_t size) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    if (KERNEL(mmap, start, size, PROT_READ | PROT_WRITE, flags, -1, 0) != (long)start)
        return false;
    KERNEL(madvise, start, size, MADV_NOHUGEPAGE);
    return true;
}

void *records_take(size_t size) {
    struct extent *extent = (struct extent *)keyed.records;
    size = (size + 7) & -8UL;
    while (extent->mapped - extent->used < size) {
        if (!map((uintptr_t)keyed.records + extent->mapped, RECORDS_STEP))
            return NULL;
        extent->mapped += RECORDS_STEP;
    }
    extent->used += size;
    return keyed.records + extent->used - size;
}

static uint8_t take_key(void) {
    uint8_t key;
    do
        key = (keyed.seed = keyed.seed * 6364136223846793005 + 1442695040888963407) >> 56;
    while (!key || keyed.is_used[key]);
    keyed.is_used[key] = true;
    return key;
}

static void nothing(void) {
}

__attribute__((used)) static __typeof__(&nothing) lay_out(void) {
    keyed.seed = __builtin_ia32_rdtsc();
    KERNEL(getrandom, &keyed.seed, sizeof keyed.seed, GRND_NONBLOCK);
    for (int i = 0; i < KEYS; i++)
        keyed.keys[i] = take_key();
    keyed.plain_key = take_key();
    // Checked code finds the runtime just below the shadow, and may look a little beyond its end.
    uintptr_t start = with_key(take_key(), (keyed.seed >> 44) * PAGE);
    size_t size = PAGE + SHADOW_SIZE + RECORDS_STEP + SLABS_SIZE;
    if (!map(start, size + RECORDS_STEP) || KERNEL(arch_prctl, ARCH_SET_GS, start + PAGE) != 0)
        stop_starting("the keyed heap needs 5 GB of address space to start; raise `ulimit -v`");
    keyed.shadow = (uint8_t *)start + PAGE;
    ((void **)keyed.shadow)[-1] = keyed_check_entry;
    KERNEL(mprotect, start, PAGE, PROT_READ);
    KERNEL(madvise, keyed.shadow, SHADOW_SIZE, MADV_DONTDUMP);
    keyed.slabs = (struct slab **)(start + size - SLABS_SIZE);
    keyed.records = (char *)start + size;
    *(struct extent *)keyed.records = (struct extent){sizeof(struct extent), RECORDS_STEP};
    keyed.first_offset = (1 + (keyed.seed >> 32) % FIRST_PLACES) * HUGE_PAGE;
    if (keyed_covers_all)
        keyed_covers_all();
    return nothing;
}

static void start_early(void) __attribute__((ifunc("lay_out")));
__attribute__((used)) static void (*const run_at_relocation)(void) = start_early;
