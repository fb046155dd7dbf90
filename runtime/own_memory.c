// The functions of the C library that make memory for own code, other than malloc and its kin.
#include "contexts.h"
#include "heap.h"
#include "own.h"
#include "permissions.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { MOST_SPANS = 32, FIRST_LINE_SIZE = 120 };

// Keyed variables. Only `is_protected` reads these, so a stale or a missing one opens nothing.
static struct span spans[MOST_SPANS];
static unsigned span_count;

static bool is_gate_return(uintptr_t address) {
    return address == (uintptr_t)own_return || address == (uintptr_t)outer_return ||
           address == (uintptr_t)raised_return;
}

struct own_rule own_rule_for(uintptr_t *frame) {
    const struct tree *tree = &sealed.own_tree;
    struct cursor at = above_frame(frame, false);
    uint32_t site = 0;
    for (uint32_t node = NODE_ROOT; tree->edges;) {
        for (skip_masking(&at); is_gate_return(at.rsp[-1]); skip_masking(&at))
            at = above_frame(at.rbp, false);
        uintptr_t caller = at.rsp[-1];
        uint32_t place = own_place_of(caller);
        place = place ? place : place_of(caller);
        const struct table_edge *edge = find_edge(tree, node, place);
        if (!edge)
            break;
        site = site ? site : place;
        node = edge->next;
        if (node == NODE_LEAF)
            return (struct own_rule){site, own_permit_holds(place - 1, OWN_PERMIT_FEEDS_POOL)};
        follow(&at, edge, caller);
    }
    return (struct own_rule){0};
}

#define RULE() own_rule_for(__builtin_frame_address(0))
#define IS_SECRET() RULE().site

void remember_protected(const void *start, size_t size) {
    unsigned index = __atomic_fetch_add(&span_count, 1, __ATOMIC_RELAXED);
    spans[index % MOST_SPANS] = (struct span){start, size};
}

bool is_protected(uintptr_t address) {
    if (IS_MASKED && mask_alias_of(address))
        return true;
    if (is_on_protected_stack(address) || heap_holds((void *)address) ||
        page_kind_at(address) != PAGE_OTHER ||
        address - ((uintptr_t)__builtin_thread_pointer() + sealed.own->thread_pages_offset) <
            sealed.own->thread_pages_size)
        return true;
    for (unsigned i = 0; i < span_count && i < MOST_SPANS; i++)
        if (is_within(spans[i].start, spans[i].size, address))
            return true;
    return false;
}

// A library's scratch memory, such as a password hash's, may take gigabytes. So it keeps its huge
// pages, and leaves to the heap what RLIMIT_MEMLOCK allows.
static void *protect_scratch(void *start, size_t size, int protection) {
    if (!pages_assign(CONNECTION, start, size, protection) ||
        madvise(start, size, MADV_DONTDUMP) != 0)
        stop_running("cannot protect a mapping; raise vm.max_map_count");
    return start;
}

EXPORT void *harden_mmap(void *hint, size_t size, int protection, int flags, int file,
                         off_t offset) {
    struct own_rule rule = RULE();
    bool is_scratch = walk_tree(&sealed.trees[CONNECTION], __builtin_frame_address(0));
    void *start = mmap(hint, size, protection, flags, file, offset);
    // In a library that was loaded late, that was the C library's.
    if (flags & MAP_FIXED && start != MAP_FAILED)
        permissions_forget(start, size);
    if (is_scratch && flags & MAP_ANONYMOUS && start != MAP_FAILED)
        return protect_scratch(start, size, protection);
    if (start == MAP_FAILED)
        return start;
    enum page_kind keyed = rule.feeds_pool ? PAGE_OF_POOL : PAGE_OF_MAPPING;
    page_kinds_set(start, size, rule.site ? keyed : PAGE_OTHER);
    if (!rule.site)
        return start;
    if (!pages_protect_as(CONNECTION, start, size, protection))
        stop_running("cannot protect a mapping; raise vm.max_map_count");
    pages_lock(start, size);
    return start;
}

// The C library would keep the secret in a buffer that any call on the stream may touch.
static FILE *unbuffered_if(bool is_secret, FILE *file) {
    if (is_secret && file)
        setvbuf(file, NULL, _IONBF, 0);
    return file;
}

EXPORT FILE *harden_own_fopen(const char *path, const char *mode) {
    return unbuffered_if(IS_SECRET(), fopen(path, mode));
}

EXPORT FILE *harden_fdopen(int descriptor, const char *mode) {
    return unbuffered_if(IS_SECRET(), fdopen(descriptor, mode));
}

EXPORT FILE *harden_popen(const char *command, const char *mode) {
    return unbuffered_if(IS_SECRET(), popen(command, mode)); // NOLINT(cert-env33-c)
}

static char *copy_text(const char *text, size_t length) {
    char *copy = call_service(SERVICE_ALLOCATE, NULL, length + 1, CONNECTION);
    return copy ? copy_bytes(copy, text, length) : NULL;
}

static size_t length_of(const char *text, size_t most) {
    return is_alias(text) ? mask_strnlen(text, most) : strnlen(text, most);
}

// The C library writes to this itself, so it is not masked.
static char *allocate_plain(size_t size) {
    return real_of(call_service(SERVICE_ALLOCATE, NULL, size, CONNECTION));
}

EXPORT char *harden_strdup(const char *text) {
    return IS_SECRET() ? copy_text(text, length_of(text, PTRDIFF_MAX)) : strdup(text);
}

EXPORT char *harden_strndup(const char *text, size_t most) {
    return IS_SECRET() ? copy_text(text, length_of(text, most)) : strndup(text, most);
}

// From there the C library grows the line by `realloc`, which keeps it protected.
static ssize_t read_line(bool is_secret, char **line, size_t *size, int end, FILE *file) {
    if (is_secret && line && size && !*line) {
        *line = allocate_plain(FIRST_LINE_SIZE);
        *size = FIRST_LINE_SIZE;
    }
    return getdelim(line, size, end, file);
}

EXPORT ssize_t harden_getdelim(char **line, size_t *size, int end, FILE *file) {
    return read_line(IS_SECRET(), line, size, end, file);
}

EXPORT ssize_t harden_getline(char **line, size_t *size, FILE *file) {
    return read_line(IS_SECRET(), line, size, '\n', file);
}

static int print_new(bool is_secret, char **text, const char *format, va_list arguments) {
    if (!is_secret)
        return vasprintf(text, format, arguments);
    va_list again;
    va_copy(again, arguments);
    int length = vsnprintf(NULL, 0, format, again);
    va_end(again);
    *text = length < 0 ? NULL : allocate_plain(length + 1UL);
    return *text ? vsnprintf(*text, length + 1UL, format, arguments) : -1;
}

EXPORT int harden_vasprintf(char **text, const char *format, va_list arguments) {
    return print_new(IS_SECRET(), text, format, arguments);
}

EXPORT int harden_vasprintf_chk(char **text, int level, const char *format, va_list arguments) {
    (void)level;
    return print_new(IS_SECRET(), text, format, arguments);
}

#define PRINT_NEW(format)                                                                          \
    va_list arguments;                                                                             \
    va_start(arguments, format);                                                                   \
    int length = print_new(IS_SECRET(), text, format, arguments);                                  \
    va_end(arguments);                                                                             \
    return length

EXPORT int harden_asprintf(char **text, const char *format, ...) {
    PRINT_NEW(format);
}

EXPORT int harden_asprintf_chk(char **text, int level, const char *format, ...) {
    (void)level;
    PRINT_NEW(format);
}
