#include "values.h"

#include "facts.h"
#include "marks.h"
#include "memory.h"

#include <emmintrin.h>
#include <string.h>

enum {
    MOST_VALUES = 256,
    MOST_OFFERS = 64,
    FEWEST_DIFFERENT = 4,
    PAGE = 4096,
    RECENT_INPUT = 1 << 16
};
enum { LARGEST_SEARCHED = 16 << 20, UNREADABLE_PAGES = 16 };

static struct known {
    uint8_t bytes[LONGEST_VALUE];
    size_t size;
    struct source *source;
} values[MOST_VALUES];
static unsigned value_count;
static size_t longest;

static struct stored {
    uintptr_t start;
    uintptr_t end;
} * stored;
static unsigned stored_count;
static uint8_t used_lines[STORED_LINES];
static unsigned used_line_count;

static uintptr_t unreadable[UNREADABLE_PAGES];

static uint8_t input[RECENT_INPUT];
static size_t input_size;
static struct map offered;

static bool is_telling(const uint8_t *bytes, size_t size) {
    if (size < SHORTEST_VALUE || size > LONGEST_VALUE)
        return false;
    uint64_t seen[4] = {0};
    unsigned different = 0;
    bool counts = true;
    for (size_t i = 0; i < size; i++) {
        different += !(seen[bytes[i] / 64] >> bytes[i] % 64 & 1);
        seen[bytes[i] / 64] |= 1ULL << bytes[i] % 64;
        counts &= i == 0 || bytes[i] == (uint8_t)(bytes[i - 1] + 1);
    }
    return different >= FEWEST_DIFFERENT && !counts;
}

void values_add(const uint8_t *bytes, size_t size, struct source *source) {
    if (!is_telling(bytes, size) || value_count == MOST_VALUES)
        return;
    struct known *value = &values[value_count++];
    memcpy(value->bytes, bytes, size);
    value->size = size;
    value->source = source;
    longest = size > longest ? size : longest;
}

static uint8_t digit(char letter) {
    return letter <= '9' ? letter - '0' : letter - 'a' + 10;
}

void values_start(void) {
    stored = store_reserve(BUFFER_WORDS * sizeof *stored);
    EACH_SOURCE(source) {
        uint8_t bytes[LONGEST_VALUE];
        size_t size = strlen(source->text) / 2;
        if (source->kind != SOURCE_VALUE || size > LONGEST_VALUE)
            continue;
        for (size_t i = 0; i < size; i++)
            bytes[i] = digit(source->text[2 * i]) << 4 | digit(source->text[2 * i + 1]);
        values_add(bytes, size, source);
    }
}

void values_range_stored(uintptr_t start, uintptr_t end) {
    if (!value_count)
        return;
    // A copy has two streams of stores going at most: its own, and the stack's.
    for (unsigned back = 1; back <= 2 && back <= stored_count; back++) {
        struct stored *near = &stored[stored_count - back];
        if (start <= near->end && end >= near->start) {
            near->start = start < near->start ? start : near->start;
            near->end = end > near->end ? end : near->end;
            return;
        }
    }
    if (stored_count < BUFFER_WORDS)
        stored[stored_count++] = (struct stored){start, end};
}

void values_line_stored(struct task *task, const struct access *access, uint64_t line) {
    if (task->in_allocator)
        return;
    uint64_t *known = &task->stored_lines[line % STORED_LINES];
    if (!*known && used_line_count < STORED_LINES)
        used_lines[used_line_count++] = line % STORED_LINES;
    *known = line;
    values_range_stored(line << LINE_BITS, ((line + 1) << LINE_BITS) + access->size - 1);
}

static void found(struct task *task, const struct known *value, uintptr_t address) {
    struct spot spot;
    layout_find(task, address, &spot);
    // An earlier frame left it there.
    static struct map on_stacks;
    if (spot.frame && (*map_at(&on_stacks, address))++ &&
        !(tags_union(address, address + 1) & DIRECT_TAGS))
        return;
    // What lies below the stack pointer, or in freed memory, is nobody's any more.
    enum { RED_ZONE = 128 };
    if (spot.frame ? spot.task == task && address < task->stack_pointer - RED_ZONE : !spot.object)
        return;
    if (spot.object && spot.object->is_read_only)
        return;
    source_was_read(value->source);
    memory_fill(task, address, value->size, COPY_TAGS);
}

static void search_bytes(struct task *task, const uint8_t *bytes, size_t size, uintptr_t address) {
    for (const struct known *value = values; value < values + value_count; value++) {
        __m128i first = _mm_set1_epi8((char)value->bytes[0]);
        __m128i last = _mm_set1_epi8((char)value->bytes[value->size - 1]);
        for (size_t i = 0; i + value->size <= size; i += sizeof first) {
            __m128i starts = _mm_loadu_si128((const __m128i *)(bytes + i));
            __m128i ends = _mm_loadu_si128((const __m128i *)(bytes + i + value->size - 1));
            unsigned hits = _mm_movemask_epi8(
                _mm_and_si128(_mm_cmpeq_epi8(starts, first), _mm_cmpeq_epi8(ends, last)));
            for (; hits; hits &= hits - 1) {
                size_t at = i + __builtin_ctz(hits);
                if (at + value->size <= size && !memcmp(bytes + at, value->bytes, value->size))
                    found(task, value, address + at);
            }
        }
    }
}

static void search_in_place(struct task *task, uintptr_t low, uintptr_t high) {
    DR_TRY_EXCEPT(dr_get_current_drcontext(),
                  { search_bytes(task, (const uint8_t *)low, high - low, low); }, {});
}

// Finding out that a page cannot be read takes a fault, so that is remembered.
static bool is_readable(uintptr_t page) {
    uintptr_t *known = &unreadable[page / PAGE % UNREADABLE_PAGES];
    uint8_t byte;
    if (*known != page && !dr_safe_read((void *)page, 1, &byte, NULL))
        *known = page;
    return *known != page;
}

void values_mappings_changed(void) {
    memset(unreadable, 0, sizeof unreadable);
}

void values_search(struct task *task, uintptr_t start, uintptr_t end) {
    static uint8_t bytes[PAGE + 2 * LONGEST_VALUE + sizeof(__m128i)];
    for (uintptr_t stop; value_count && start < end; start = stop) {
        uintptr_t page = start & ~(uintptr_t)(PAGE - 1);
        stop = page + PAGE < end ? page + PAGE : end;
        uintptr_t low = start - (longest - 1), high = stop + (longest - 1);
        if (low >= page && high + sizeof(__m128i) <= page + PAGE) {
            search_in_place(task, low, high);
            continue;
        }
        // Either neighbour of the page may be unreadable.
        if (low < page && !is_readable(page - PAGE))
            low = page;
        if (high > page + PAGE && !is_readable(page + PAGE))
            high = page + PAGE;
        if (dr_safe_read((void *)low, high - low, bytes, NULL))
            search_bytes(task, bytes, high - low, low);
    }
}

void values_search_stored(struct task *task) {
    while (used_line_count)
        task->stored_lines[used_lines[--used_line_count]] = 0;
    for (unsigned i = 0; i < stored_count; i++)
        values_search(task, stored[i].start, stored[i].end);
    stored_count = 0;
}

void values_note_input(uintptr_t start, size_t size) {
    size = size < RECENT_INPUT / 4 ? size : RECENT_INPUT / 4;
    if (input_size + size > RECENT_INPUT)
        input_size = 0;
    if (dr_safe_read((void *)start, size, input + input_size, NULL))
        input_size += size;
}

static bool came_from_outside(const uint8_t *bytes, size_t size) {
    size_t printable = 0;
    while (printable < size && bytes[printable] >= ' ' && bytes[printable] <= '~')
        printable++;
    for (size_t i = 0; printable < size && i + size <= RECENT_INPUT; i++)
        if (input[i] == bytes[0] && !memcmp(input + i, bytes, size))
            return true;
    return printable == size;
}

static void search_object(struct object *object, void *task) {
    // The tracer's own file counts as one of the C library's.
    bool is_system = object->image && config.images[object->image].role == ROLE_SYSTEM;
    if (!is_system && !object->is_read_only && object->end - object->start <= LARGEST_SEARCHED)
        values_search(task, object->start, object->end);
}

void values_offer(struct task *task, uintptr_t start, size_t size) {
    uint8_t bytes[LONGEST_VALUE];
    if (size > LONGEST_VALUE || offered.used >= MOST_OFFERS ||
        !dr_safe_read((void *)start, size, bytes, NULL) || !is_telling(bytes, size))
        return;
    uint64_t hash = 0;
    for (size_t i = 0; i < size; i++)
        hash = hash_step(hash, bytes[i]);
    if (map_has(&offered, hash))
        return;
    *map_at(&offered, hash) = true;
    if (!came_from_outside(bytes, size))
        return;
    fact_begin(FACT_VALUE);
    fact_bytes(bytes, size);
    values_add(bytes, size, NULL);
    layout_each(search_object, task);
    if (task->stack->slot - task->stack_pointer <= LARGEST_SEARCHED)
        values_search(task, task->stack_pointer, task->stack->slot);
}
