// Each heap is one reservation, cut into slots. A run of slots is a chunk: it holds objects of one
// size class, or one large object, and ends in a guard page. Free objects are all zeros but for a
// link and a mark. After the heaps comes a reservation of the same size, for what `heap_lend`
// copies.
#include "heap.h"
#include "size_classes.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

enum {
    SLOT = 128 << 10,
    LARGEST_SMALL = 32 << 10,
    MOST_CHUNK_SLOTS = 64, // Chunks grow, so that a big heap needs few mappings.
    SHARE_OF_ADDRESS_LIMIT = 8,
};

#define RESERVATION ((size_t)192 << 30)

enum kind { UNUSED, RESERVED, LARGE, FIRST_CLASS };

struct slot {
    uint32_t kind : 7;
    uint32_t lent : 1;
    uint32_t chunk_slots : 24; // In a chunk's first slot.
};

struct free_object {
    struct free_object *next;
    uintptr_t mark;
};

// Lies at the start of a heap, under its key.
struct records {
    struct class {
        struct free_list free;
        char *unused;
        size_t unused_size;
        size_t chunk_slots;
    } classes[HEAP_CLASSES];
    size_t lowest_unused;
    size_t highest_used;
    struct slot slots[];
};

static char *start_of(enum domain domain) {
    return sealed.heaps + domain * sealed.heap_size;
}

#define RECORDS ((struct records *)start_of(domain))

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static struct slot *slot_of(const void *object) {
    enum domain domain = heap_domain_of(object);
    return &RECORDS->slots[((const char *)real_of(object) - start_of(domain)) / SLOT];
}

static size_t records_size(void) {
    size_t size = sizeof(struct records) + sealed.heap_size / SLOT * sizeof(struct slot);
    return (size + PAGE - 1) / PAGE * PAGE;
}

static size_t usable_size(size_t slots) {
    return slots * SLOT - PAGE;
}

// A chunk that is too large for a stripe has no masks. It starts where a stripe does, so it covers
// no other chunk's.
static bool has_masks(size_t slots) {
    return IS_MASKED && shares_fit(NULL, slots * SLOT);
}

// Without keys, a guard page after each size class would cost every gate a system call.
static size_t protected_size(size_t slots, unsigned kind) {
    return sealed.uses_permissions && kind != LARGE ? slots * SLOT : usable_size(slots);
}

static void lock_chunk(char *chunk, size_t slots, unsigned kind) {
    size_t size = protected_size(slots, kind);
    has_masks(slots) ? shares_lock(chunk, size) : pages_lock(chunk, size);
}

static size_t find_unused(enum domain domain, size_t count, size_t alignment) {
    struct records *records = RECORDS;
    if (!records->lowest_unused)
        records->lowest_unused = records_size() / SLOT + 1;
    while (records->slots[records->lowest_unused].kind != UNUSED)
        records->lowest_unused++;
    if (IS_MASKED && !has_masks(count) && alignment < 2 * STRIPE)
        alignment = 2 * STRIPE;
    size_t run = 0;
    for (size_t i = records->lowest_unused; i < sealed.heap_size / SLOT - 1; i++) {
        bool fits = run || (uintptr_t)(start_of(domain) + i * SLOT) % alignment == 0;
        fits &= !has_masks(count) || shares_fit(start_of(domain) + i * SLOT, SLOT);
        run = fits && records->slots[i].kind == UNUSED ? run + 1 : 0;
        if (run == count)
            return i + 1 - count;
    }
    return 0;
}

static char *make_chunk(enum domain domain, size_t count, unsigned kind, size_t alignment) {
    size_t first = find_unused(domain, count, alignment);
    char *chunk = start_of(domain) + first * SLOT;
    size_t size = protected_size(count, kind);
    if (!first || !(has_masks(count) ? shares_protect(domain, chunk, size)
                                     : pages_protect(domain, chunk, size))) {
        errno = ENOMEM;
        return NULL;
    }
    lock_chunk(chunk, count, kind);
    for (size_t i = 0; i < count; i++)
        RECORDS->slots[first + i].kind = i && kind == LARGE ? RESERVED : kind;
    RECORDS->slots[first].chunk_slots = count;
    if (first + count > RECORDS->highest_used)
        RECORDS->highest_used = first + count;
    return chunk;
}

static void *allocate_large(enum domain domain, size_t size, size_t alignment) {
    if (size >= sealed.heap_size) {
        errno = ENOMEM;
        return NULL;
    }
    size_t count = (size + sealed.label_sizes[domain] + PAGE + SLOT - 1) / SLOT;
    pthread_mutex_lock(&mutex);
    void *chunk = make_chunk(domain, count, LARGE, alignment);
    pthread_mutex_unlock(&mutex);
    return has_masks(count) ? alias_of(chunk) : chunk;
}

static void free_large(void *object, struct slot *slot) {
    enum domain domain = heap_domain_of(object);
    size_t count = slot->chunk_slots;
    size_t first = slot - RECORDS->slots;
    pages_release(object, usable_size(count));
    if (has_masks(count))
        masks_release(object, usable_size(count));
    pthread_mutex_lock(&mutex);
    for (size_t i = 0; i < count; i++)
        slot[i] = (struct slot){.lent = slot[i].lent};
    if (first < RECORDS->lowest_unused)
        RECORDS->lowest_unused = first;
    pthread_mutex_unlock(&mutex);
}

static void move_objects(struct free_list *to, struct free_list *from, size_t count) {
    for (; count && from->first; count--, from->count--, to->count++) {
        struct free_object *object = from->first;
        from->first = object->next;
        object->next = to->first;
        to->first = object;
    }
}

static void *carve(enum domain domain, unsigned index) {
    struct class *class = &RECORDS->classes[index];
    size_t size = class_size(index);
    if (class->unused_size < size) {
        size_t slots = class->chunk_slots ? class->chunk_slots : 1;
        char *chunk = make_chunk(domain, slots, FIRST_CLASS + index, PAGE);
        if (!chunk)
            return NULL;
        class->unused = chunk;
        class->unused_size = usable_size(slots);
        class->chunk_slots = slots < MOST_CHUNK_SLOTS ? slots * 2 : slots;
    }
    class->unused += size;
    class->unused_size -= size;
    return class->unused - size;
}

static void *take(struct free_list *list) {
    struct free_object *object = list->first;
    list->first = object->next;
    // A server's objects were mostly freed by an earlier request, and have left the caches.
    __builtin_prefetch(list->first, 1);
    list->count--;
    *object = (struct free_object){0};
    return object;
}

static __attribute__((noinline)) void *refill(enum domain domain, struct free_list *list,
                                              unsigned class) {
    pthread_mutex_lock(&mutex);
    size_t batch = thread.cached_bytes / 4 / class_size(class) + 1;
    move_objects(list, &RECORDS->classes[class].free, batch);
    void *object = list->first ? take(list) : carve(domain, class);
    pthread_mutex_unlock(&mutex);
    return object;
}

static bool is_small(enum domain domain, size_t size) {
    return size <= LARGEST_SMALL - sealed.label_sizes[domain];
}

static inline void *allocate_block(enum domain domain, size_t size) {
    unsigned class = class_for(size);
    struct free_list *list = &thread.caches[domain]->lists[class];
    return alias_of(list->first ? take(list) : refill(domain, list, class));
}

void *heap_allocate(enum domain domain, size_t size) {
    return is_small(domain, size) ? allocate_block(domain, size + sealed.label_sizes[domain])
                                  : allocate_large(domain, size, PAGE);
}

// Chunks start on a page, so a block whose size is a power of two is aligned to it, up to a page.
void *heap_allocate_aligned(enum domain domain, size_t alignment, size_t size) {
    if (alignment > PAGE || !is_small(domain, size))
        return allocate_large(domain, size, alignment);
    while (alignment < size + sealed.label_sizes[domain])
        alignment *= 2;
    return allocate_block(domain, alignment);
}

static __attribute__((noinline)) void give_back(enum domain domain, unsigned class, size_t count) {
    pthread_mutex_lock(&mutex);
    move_objects(&RECORDS->classes[class].free, &thread.caches[domain]->lists[class], count);
    pthread_mutex_unlock(&mutex);
}

static uintptr_t mark_of(const void *object) {
    return sealed.cookie ^ (uintptr_t)object;
}

static inline void require_live(const struct free_object *object, const struct slot *slot) {
    if (slot->kind < FIRST_CLASS ? slot->kind != LARGE || (uintptr_t)object % SLOT
                                 : (uintptr_t)object % GRAIN || object->mark == mark_of(object))
        stop_running("a protected object was freed twice, or was never allocated");
}

static char *lent_copy_of(void *bytes) {
    return (char *)bytes + DOMAINS * sealed.heap_size;
}

void heap_free(void *object) {
    object = real_of(object);
    struct slot *slot = slot_of(object);
    require_live(object, slot);
    if (slot->kind == LARGE) {
        free_large(object, slot);
        return;
    }
    struct free_object *freed = object;
    unsigned class = slot->kind - FIRST_CLASS;
    size_t size = class_size(class);
    enum domain domain = heap_domain_of(object);
    struct free_list *list = &thread.caches[domain]->lists[class];
    *freed = (struct free_object){.next = list->first, .mark = mark_of(object)};
    list->first = freed;
    memset(freed + 1, 0, size - sizeof *freed);
    if (IS_MASKED)
        memset((char *)object + MASK_DISTANCE, 0, size);
    if (slot->lent)
        memset(lent_copy_of(object), 0, size);
    if (++list->count * size > thread.cached_bytes)
        give_back(domain, class, list->count / 2);
}

static size_t block_size(const struct slot *slot) {
    return slot->kind < FIRST_CLASS ? usable_size(slot->chunk_slots)
                                    : class_size(slot->kind - FIRST_CLASS);
}

size_t heap_size_of(const void *object) {
    return block_size(slot_of(object)) - sealed.label_sizes[heap_domain_of(object)];
}

// A label follows the usable bytes.
static uint32_t *label_of(const void *object) {
    return sealed.label_sizes[heap_domain_of(object)]
               ? (uint32_t *)((const char *)real_of(object) + heap_size_of(object))
               : NULL;
}

void heap_label(void *object, uint32_t site) {
    uint32_t *label = label_of(object);
    if (label)
        *label = site;
}

uint32_t heap_describe(const void *address, size_t *offset, size_t *size) {
    address = real_of(address);
    if (!heap_holds(address) || slot_of(address)->kind == UNUSED)
        return 0;
    enum domain domain = heap_domain_of(address);
    const struct slot *first = slot_of(address);
    while (!first->chunk_slots && first > RECORDS->slots)
        first--;
    const char *chunk = start_of(domain) + (first - RECORDS->slots) * SLOT;
    if (!first->chunk_slots)
        return 0;
    *offset = ((const char *)address - chunk) % block_size(first);
    const char *object = (const char *)address - *offset;
    if (object + block_size(first) > chunk + usable_size(first->chunk_slots))
        return 0;
    *size = heap_size_of(object);
    return label_of(object) ? *label_of(object) : 0;
}

void *heap_reallocate(void *object, size_t size) {
    require_live(real_of(object), slot_of(object));
    size_t old_size = heap_size_of(object);
    if (size && size <= old_size)
        return object;
    void *moved = size ? heap_allocate(heap_domain_of(object), size) : NULL;
    // The C library works on such an object itself.
    if (!is_alias(object))
        moved = real_of(moved);
    if (moved)
        copy_bytes(moved, object, old_size);
    if (moved && label_of(object))
        heap_label(moved, *label_of(object));
    if (moved || !size)
        heap_free(object);
    return moved;
}

void heap_empty_caches(void) {
    for (enum domain domain = 0; domain < DOMAINS; domain++)
        for (unsigned class = 0; class < HEAP_CLASSES; class ++)
            if (thread.caches[domain]->lists[class].first)
                give_back(domain, class, SIZE_MAX);
}

// The copy lies at a fixed distance, so it lasts as long as the object, and is wiped with it.
void *heap_lend(void *bytes, size_t size) {
    const enum domain domain = CONNECTION;
    if (!is_within(start_of(domain), sealed.heap_size, (uintptr_t)real_of(bytes)))
        return images_lend(bytes, size);
    size_t offset = 0;
    size_t object_size = size;
    heap_describe(bytes, &offset, &object_size);
    if (size > object_size - offset)
        size = object_size - offset;
    struct slot *slot = slot_of((char *)bytes - (offset < LARGEST_SMALL ? offset : 0));
    if (!slot->lent) {
        char *copies = start_of(DOMAINS) + (slot - RECORDS->slots) * SLOT;
        if (KERNEL(mprotect, copies, 2 * (size_t)SLOT, PROT_READ | PROT_WRITE) != 0)
            stop_running("out of memory mappings; raise vm.max_map_count");
        KERNEL(madvise, copies, 2 * (size_t)SLOT, MADV_NOHUGEPAGE);
        pthread_mutex_lock(&mutex);
        slot->lent = 1;
        pthread_mutex_unlock(&mutex);
    }
    return copy_bytes(lent_copy_of(real_of(bytes)), bytes, size);
}

// A child inherits no memory locks.
void heap_lock_again(void) {
    for (enum domain domain = 0; domain < DOMAINS; domain++)
        for (size_t i = 0; i < RECORDS->highest_used; i++)
            if (RECORDS->slots[i].chunk_slots)
                lock_chunk(start_of(domain) + i * SLOT, RECORDS->slots[i].chunk_slots,
                           RECORDS->slots[i].kind);
}

static void before_fork(void) {
    pthread_mutex_lock(&mutex);
}

static void after_fork(void) {
    pthread_mutex_unlock(&mutex);
}

// Each heap starts where a stripe of data does, or all lie within one.
static void reserve_masked(size_t size) {
    while (size > STRIPE && size / (DOMAINS + 1) < 2 * STRIPE)
        size /= 2;
    sealed.heaps = planes_reserve(size);
    sealed.heap_size = size / (DOMAINS + 1);
}

static void reserve(size_t size) {
    char *start = pages_reserve(size, 0);
    // Only slots that are aligned themselves can serve larger alignments.
    sealed.heaps = start + -(uintptr_t)start % SLOT;
    sealed.heap_size = (size / (DOMAINS + 1) / SLOT - 1) * SLOT;
}

void heap_start(void) {
    size_t size = pages_allowance(RESERVATION, SHARE_OF_ADDRESS_LIMIT);
    IS_MASKED ? reserve_masked(size) : reserve(size);
    // A masked store changes both shares of a whole word, so there a label has one to itself.
    size_t label_size = IS_MASKED ? sizeof(uint64_t) : sizeof(uint32_t);
    for (enum domain domain = 0; domain < DOMAINS; domain++) {
        sealed.label_sizes[domain] = domain == LONG_TERM || runs_single_steps() ? label_size : 0;
        if (!pages_protect(domain, start_of(domain), records_size()))
            stop_starting("cannot map the protected heap");
    }
    pthread_atfork(before_fork, after_fork, after_fork);
}
