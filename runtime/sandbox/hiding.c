// A key opens whole pages, and a lent variable shares its pages with the rest of the stack. So
// while the library runs, what lies beside the loans is kept in the thread's cell, with zeros in
// its place. Addresses stay as they are, which libraries that keep or compare pointers need.
//
//      |    page    |    page    |    page    |    page    |
//      |   closed   |000[ lent buffer ]000[s]0|   closed   |
#include "sandbox.h"

#include <sys/single_threaded.h>

static void append(struct byte_list *list, struct bytes bytes) {
    struct bytes *last = list->count ? &list->items[list->count - 1] : NULL;
    if (bytes.start >= bytes.end)
        return;
    if (last && bytes.start <= last->end)
        last->end = bytes.end > last->end ? bytes.end : last->end;
    else
        list->items[list->count++] = bytes;
}

// Adds one to the `count` sorted items.
static void insert(struct bytes *items, unsigned count, struct bytes item) {
    for (; count && items[count - 1].start > item.start; count--)
        items[count] = items[count - 1];
    items[count] = item;
}

// Both are sorted, and `holes` may overlap each other.
static void subtract(const struct byte_list *whole, const struct bytes *holes, unsigned count,
                     struct byte_list *rest) {
    rest->count = 0;
    for (unsigned i = 0; i < whole->count; i++) {
        struct bytes left = whole->items[i];
        for (const struct bytes *hole = holes; hole < holes + count; hole++) {
            if (hole->end <= left.start || hole->start >= left.end)
                continue;
            append(rest, (struct bytes){left.start, hole->start});
            left.start = hole->end;
        }
        append(rest, left);
    }
}

// Another thread may use a variable of this one's at any time, so then only dead frames are hidden.
static void keep_live_frames(struct byte_list *hidden, const struct passage *passage) {
    uintptr_t live = bytes_hold(side.stack, (uintptr_t)passage) ? (uintptr_t)(passage + 1) : 0;
    while (hidden->count && hidden->items[hidden->count - 1].start >= live)
        hidden->count--;
    if (hidden->count && hidden->items[hidden->count - 1].end > live)
        hidden->items[hidden->count - 1].end = live;
}

void hide_program(struct cell *cell) {
    const struct call_across *call = &cell->calls[cell->depth - 1];
    struct bytes loans[MOST_LOANS], suspects[MOST_SUSPECTS];
    struct byte_list pages, open;
    for (unsigned i = 0; i < call->loan_count; i++)
        insert(loans, i, cell->loans[i]);
    pages.count = 0;
    for (unsigned i = 0; i < call->loan_count; i++)
        append(&pages, (struct bytes){page_of(loans[i].start), page_of(loans[i].end + PAGE - 1)});

    subtract(&pages, loans, call->loan_count, &cell->hidden);
    if (sealed.log_name)
        cell->hidden.count = 0;
    else if (!__libc_single_threaded)
        keep_live_frames(&cell->hidden, call->passage);
    char *saved = cell->saved;
    for (unsigned i = 0; i < cell->hidden.count; i++) {
        void *start = (void *)cell->hidden.items[i].start;
        size_t size = cell->hidden.items[i].end - (uintptr_t)start;
        move_bytes(saved, start, size);
        saved += size;
        __asm__ volatile("rep stosb" : "+D"(start), "+c"(size) : "a"(0) : "memory");
    }

    for (unsigned i = 0; i < call->suspect_count; i++)
        insert(suspects, i, (struct bytes){call->suspects[i], call->suspects[i] + PAGE});
    subtract(&pages, suspects, call->suspect_count, &open);
    shutters_close(cell, &open);
}

static bool is_zero(struct bytes bytes) {
    typedef uint64_t __attribute__((aligned(1), may_alias)) word;
    uint64_t bits = 0;
    for (; bytes.end - bytes.start >= 4 * sizeof(word); bytes.start += 4 * sizeof(word)) {
        const word *words = (const word *)bytes.start;
        bits |= words[0] | words[1] | words[2] | words[3];
    }
    for (; bytes.start < bytes.end; bytes.start++)
        bits |= *(const uint8_t *)bytes.start;
    return !bits;
}

void reveal_program(struct cell *cell) {
    shutters_open(cell);
    const char *saved = cell->saved;
    for (unsigned i = 0; i < cell->hidden.count; i++) {
        struct bytes bytes = cell->hidden.items[i];
        if (!is_zero(bytes)) {
            while (!*(const char *)bytes.start)
                bytes.start++;
            stop_running("violation: sandboxed code wrote to %#lx in the program's stack, beside "
                         "what it was lent",
                         bytes.start);
        }
        move_bytes((void *)bytes.start, saved, bytes.end - bytes.start);
        saved += bytes.end - bytes.start;
    }
    cell->hidden.count = 0;
}
