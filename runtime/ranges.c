// The pages of the domains, where no key marks them. Neighbours are joined, since each entry costs
// a gate one system call.
//
// Another thread may fork at any moment, so the table is good after every single store. At worst
// two entries then overlap.
#include "permissions.h"

#include <sys/mman.h>

// As many as a process has mappings by default.
enum { MOST_RANGES = 1 << 16 };

struct range *ranges;
size_t range_count;

#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)

void ranges_start(void) {
    ranges = mmap(NULL, MOST_RANGES * sizeof *ranges, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (ranges == MAP_FAILED)
        stop_starting("no memory for the list of protected pages; raise `ulimit -v`");
}

static void insert(struct range range) {
    size_t index = 0;
    while (index < range_count && ranges[index].end)
        index++;
    if (index == MOST_RANGES)
        stop_running("over %d protected mappings need protection keys", MOST_RANGES);
    ranges[index] = (struct range){range.start, 0, range.protection, range.domain};
    STORE(ranges[index].end, range.end);
    if (index == range_count)
        STORE(range_count, index + 1);
}

void ranges_remove(uintptr_t start, uintptr_t end) {
    for (struct range *one = ranges; one < ranges + range_count; one++) {
        if (one->end <= start || one->start >= end)
            continue;
        if (one->end > end)
            insert((struct range){end, one->end, one->protection, one->domain});
        STORE(one->end, one->start < start ? start : 0);
    }
    while (range_count && !ranges[range_count - 1].end)
        STORE(range_count, range_count - 1);
}

void ranges_add(struct range range) {
    ranges_remove(range.start, range.end);
    struct range *below = NULL;
    struct range *above = NULL;
    for (struct range *one = ranges; one < ranges + range_count; one++) {
        if (!one->end || one->domain != range.domain || one->protection != range.protection)
            continue;
        below = one->end == range.start ? one : below;
        above = one->start == range.end ? one : above;
    }
    if (below)
        STORE(below->end, above ? above->end : range.end);
    if (below && above)
        STORE(above->end, 0);
    else if (above)
        STORE(above->start, range.start);
    else if (!below)
        insert(range);
}

struct range ranges_first(uintptr_t start, uintptr_t end) {
    struct range first = {.start = end};
    for (const struct range *one = ranges; one < ranges + range_count; one++)
        if (one->end > start && one->start < first.start)
            first = *one;
    first.start = first.start > start ? first.start : start;
    first.end = start >= end ? 0 : first.end < end ? first.end : end;
    return first;
}
