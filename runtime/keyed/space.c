// The memory of small objects: shared mappings, each mapped again for every key.
//
// Each alias of a page takes a fault and a TLB entry of its own, so the pages are made huge where
// the kernel will. A child of `fork` inherits none of these mappings, and gets a copy.
#include "../permissions.h"
#include "keyed.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20, FIRST_SEGMENT = 16 << 20, MOST_SEGMENTS = 64, COLLAPSE = 25 };

static struct space {
    unsigned count;
    uintptr_t used;
    uintptr_t huge_end; // 0 while the zone is too little used to be worth a huge page.
    struct segment {
        uintptr_t start;
        uintptr_t end;
        char *copy;
    } segments[MOST_SEGMENTS];
} spaces[ZONES];

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static __thread unsigned lock_depth; // A fork holds it while other handlers allocate.

void space_lock(void) {
    if (!lock_depth++)
        pthread_mutex_lock(&mutex);
}

void space_unlock(void) {
    if (!--lock_depth)
        pthread_mutex_unlock(&mutex);
}

static char *plain(uintptr_t offset) {
    return (char *)with_key(keyed.plain_key, offset);
}

static size_t size_of(const struct segment *segment) {
    return segment->end - segment->start;
}

static bool map_shared(unsigned zone, char *start, size_t size) {
    const int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    if (KERNEL(mmap, start, size, PROT_READ | PROT_WRITE, flags, -1, 0) != (long)start)
        return false;
    if (zone == ORDINARY || pages_protect(zone, start, size))
        return true;
    pages_unmap(start, size);
    return false;
}

// The aliases inherit the protection key and the advice. Returns how many were made.
static unsigned map_aliases(unsigned zone, const struct segment *segment) {
    char *source = plain(segment->start);
    size_t size = size_of(segment);
    KERNEL(madvise, source, size, MADV_DONTFORK);
    KERNEL(madvise, source, size, MADV_DONTDUMP);
    KERNEL(madvise, source, size, MADV_HUGEPAGE);
    unsigned made = 0;
    for (; made < KEYS; made++) {
        char *alias = (char *)with_key(keyed.keys[made], segment->start);
        // This claims the place, so that no mapping of the program's is replaced.
        const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
        if (KERNEL(mmap, alias, size, PROT_NONE, flags, -1, 0) != (long)alias)
            break;
        permissions_forget(alias, size);
        if (KERNEL(mremap, source, 0, size, MREMAP_MAYMOVE | MREMAP_FIXED, alias) != (long)alias ||
            (zone != ORDINARY && sealed.uses_permissions &&
             !pages_assign(zone, alias, size, PROT_READ | PROT_WRITE))) {
            pages_unmap(alias, size);
            break;
        }
    }
    return made;
}

static bool map_segment(unsigned zone, const struct segment *segment) {
    if (!map_shared(zone, plain(segment->start), size_of(segment)))
        return false;
    unsigned made = map_aliases(zone, segment);
    if (made == KEYS)
        return true;
    while (made--)
        pages_unmap((void *)with_key(keyed.keys[made], segment->start), size_of(segment));
    pages_unmap(plain(segment->start), size_of(segment));
    return false;
}

// Small objects have the first 4 GB of a domain's zone, and 16 GB of the ordinary one.
static bool add_segment(unsigned zone) {
    struct space *space = &spaces[zone];
    uintptr_t base = (uintptr_t)zone << ZONE_SHIFT, first = base + keyed.first_offset;
    uintptr_t limit = base + ((uintptr_t)1 << (zone == ORDINARY ? ZONE_SHIFT + 1 : ZONE_SHIFT - 1));
    uintptr_t start = space->count ? space->segments[space->count - 1].end : first;
    size_t size = start - first > FIRST_SEGMENT ? start - first : FIRST_SEGMENT;
    for (; size >= HUGE_PAGE && space->count < MOST_SEGMENTS;
         size = size / 2 & -(size_t)HUGE_PAGE) {
        struct segment segment = {start, start + size, NULL};
        if (segment.end <= limit && map_segment(zone, &segment)) {
            space->segments[space->count++] = segment;
            space->used = space->used ? space->used : start;
            return true;
        }
    }
    return false;
}

// Linux has this since 6.1. Without it, everything works more slowly.
static void make_huge(char *page) {
    (void)*(volatile char *)page;
    KERNEL(madvise, page, HUGE_PAGE, COLLAPSE);
    (void)*(volatile char *)page;
}

static void extend_huge(struct space *space) {
    for (; space->huge_end && space->huge_end < space->used; space->huge_end += HUGE_PAGE)
        make_huge(plain(space->huge_end));
}

// Only what is mapped through the locked alias stays out of swap.
static void lock_secrets(uintptr_t start, uintptr_t end) {
    uintptr_t first = start & -(uintptr_t)HUGE_PAGE;
    pages_lock(plain(first), (end - first + HUGE_PAGE - 1) & -(uintptr_t)HUGE_PAGE);
    for (; start < end; start += PAGE)
        (void)*(volatile char *)plain(start);
}

uintptr_t space_take(unsigned zone, size_t size, size_t alignment) {
    struct space *space = &spaces[zone];
    int error = errno;
    while (!space->count || ((space->used + alignment - 1) & -alignment) + size >
                                space->segments[space->count - 1].end)
        if (!add_segment(zone))
            return 0;
    uintptr_t start = (space->used + alignment - 1) & -alignment;
    space->used = start + size;
    extend_huge(space);
    if (zone != ORDINARY)
        lock_secrets(start, start + size);
    errno = error;
    return start;
}

void space_speed_up(unsigned zone) {
    struct space *space = &spaces[zone];
    int error = errno;
    space_lock();
    if (!space->huge_end) {
        space->huge_end = space->segments[0].start;
        extend_huge(space);
    }
    space_unlock();
    errno = error;
}

void space_relock(void) {
    for (unsigned zone = 0; zone < DOMAINS; zone++)
        if (spaces[zone].count)
            lock_secrets(spaces[zone].segments[0].start, spaces[zone].used);
}

bool space_has_secrets(void) {
    return spaces[CONNECTION].count || spaces[LONG_TERM].count;
}

bool space_holds(uintptr_t address) {
    const struct space *space = &spaces[zone_of(address)];
    return is_keyed(address) && keyed.is_used[key_of(address)] && space->count &&
           offset_of(address) >= space->segments[0].start && offset_of(address) < space->used;
}

#define EACH_SEGMENT(zone, segment)                                                                \
    for (unsigned(zone) = 0; (zone) < ZONES; (zone)++)                                             \
        for (struct segment * (segment) = spaces[zone].segments;                                   \
             (segment) < spaces[zone].segments + spaces[zone].count; (segment)++)

// The copy lies in the alias of key 0, which is otherwise unused.
void space_copy(void) {
    EACH_SEGMENT(zone, segment) {
        const struct space *space = &spaces[zone];
        char *copy = (char *)with_key(0, segment->start);
        if (!map_shared(zone, copy, size_of(segment)))
            continue;
        segment->copy = copy;
        KERNEL(madvise, copy, size_of(segment), MADV_HUGEPAGE);
        for (uintptr_t at = segment->start; at < segment->end && at < space->huge_end;
             at += HUGE_PAGE)
            make_huge(copy + (at - segment->start));
        uintptr_t end = space->used < segment->end ? space->used : segment->end;
        const void *from = plain(segment->start);
        size_t size = end > segment->start ? end - segment->start : 0;
        // A string move keeps secrets out of the vector registers.
        __asm__ volatile("rep movsb" : "+D"(copy), "+S"(from), "+c"(size) : : "memory");
    }
}

void space_drop_copy(void) {
    EACH_SEGMENT(zone, segment) {
        if (segment->copy)
            pages_unmap(segment->copy, size_of(segment));
        segment->copy = NULL;
    }
}

bool space_adopt_copy(void) {
    EACH_SEGMENT(zone, segment) {
        char *home = plain(segment->start);
        size_t size = size_of(segment);
        if (!segment->copy)
            return false;
        permissions_forget(segment->copy, size);
        permissions_forget(home, size);
        if (KERNEL(mremap, segment->copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, home) == -1 ||
            (zone != ORDINARY && !pages_assign(zone, home, size, PROT_READ | PROT_WRITE)) ||
            map_aliases(zone, segment) != KEYS)
            return false;
        segment->copy = NULL;
    }
    return true;
}
