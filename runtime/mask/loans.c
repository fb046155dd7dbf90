#include "loans.h"

#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

struct loan {
    struct loan *older;
    char *alias; // NULL for scratch memory.
    size_t size;
    size_t skipped; // What the call fills before it comes to these bytes.
    enum use use;
    bool is_mapping;
    _Alignas(max_align_t) char bytes[];
};

// A file that is read past the cache needs an aligned buffer.
static size_t padding(const char *space, const void *alias) {
    size_t alignment = alias && (uintptr_t)alias % PAGE == 0 ? PAGE : _Alignof(max_align_t);
    return -((uintptr_t)space + sizeof(struct loan)) % alignment;
}

static struct loan *map_loan(size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *pages = (char *)KERNEL(mmap, NULL, PAGE + size, PROT_NONE, flags, -1, 0);
    enum domain domain = thread.level == LEVEL_LONG_TERM ? LONG_TERM : CONNECTION;
    if (pages == MAP_FAILED || !pages_protect(domain, pages, PAGE + size))
        stop_running("no room to unmask %zu bytes for the C library; raise `ulimit -v`", size);
    pages_lock(pages, PAGE + size);
    return (struct loan *)(pages + PAGE) - 1;
}

static struct loan *new_loan(struct lender *lender, void *alias, size_t size, enum use use) {
    size_t gap = padding(lender->space, alias);
    size_t needed = gap + sizeof(struct loan) + size;
    bool fits = needed <= lender->room;
    struct loan *loan = fits ? (struct loan *)(lender->space + gap) : map_loan(size);
    lender->space += fits ? needed : 0;
    lender->room -= fits ? needed : 0;
    *loan = (struct loan){lender->newest, alias, size, .use = use, .is_mapping = !fits};
    return lender->newest = loan;
}

void *lend_scratch(struct lender *lender, size_t size) {
    return new_loan(lender, NULL, size, READ)->bytes;
}

void *lend(struct lender *lender, void *bytes, size_t size, enum use use) {
    char *alias = mask_open_alias(bytes);
    if (!alias)
        return bytes;
    char *copy = new_loan(lender, alias, size, use)->bytes;
    if (use == READ || use == CHANGED)
        mask_memmove(copy, alias, size);
    else if (use == WRITTEN)
        memset(copy, 0, size);
    else if (use == LINE)
        memset(copy, 1, size);
    return copy;
}

// A line may have zeros within it, but none comes after its end.
static size_t line_size(const struct loan *loan) {
    const char *end = memrchr(loan->bytes, 0, loan->size);
    return end ? end + 1 - loan->bytes : 0;
}

static size_t written_size(const struct loan *loan, long result, size_t filled) {
    size_t reached = filled > loan->skipped ? filled - loan->skipped : 0;
    switch (loan->use) {
    case WRITTEN:
        return (int)result == -1 ? 0 : loan->size;
    case CHANGED:
        return loan->size;
    case FILLED:
        return reached < loan->size ? reached : loan->size;
    case LINE:
        return line_size(loan);
    default:
        return 0;
    }
}

long lender_finish(struct lender *lender, long result, size_t filled) {
    int error = errno;
    long translated = result;
    for (struct loan *loan = lender->newest, *older; loan; loan = older) {
        older = loan->older;
        size_t written = written_size(loan, result, filled);
        if (written)
            mask_memmove(loan->alias, loan->bytes, written);
        if (loan->alias && is_within(loan->bytes, loan->size, result))
            translated = (long)(loan->alias + ((char *)result - loan->bytes));
        // A read that gets little must not pay for all the pages that it asked for.
        explicit_bzero(loan->bytes, loan->use == FILLED && loan->is_mapping ? written : loan->size);
        if (loan->is_mapping)
            KERNEL(munmap, loan->bytes - PAGE, PAGE + loan->size);
    }
    errno = error;
    return translated;
}

static char *lend_text(struct lender *lender, char *text) {
    return mask_open_alias(text) ? lend(lender, text, mask_strlen(text) + 1, READ) : text;
}

// An array of pairs of words, or of single ones, of which the first is a pointer.
static bool names_masked(void *array, size_t count, size_t stride) {
    if ((intptr_t)array < 0)
        return mask_open_alias(array);
    for (size_t i = 0; i < count; i++)
        if (mask_open_alias(((void **)array)[i * stride]))
            return true;
    return mask_open_alias(array);
}

static void *copy_of(struct lender *lender, const void *bytes, size_t size) {
    return mask_memmove(lend_scratch(lender, size), bytes, size);
}

static char **lend_words(struct lender *lender, char **words) {
    if (!words || ((intptr_t)words < 0 && !mask_open_alias(words)))
        return words;
    size_t count = 0;
    for (char *word; mask_memmove(&word, words + count++, sizeof word), word;) {
    }
    if (!names_masked(words, count, 1))
        return words;
    char **copy = copy_of(lender, words, count * sizeof *words);
    for (size_t i = 0; i < count; i++)
        copy[i] = lend_text(lender, copy[i]);
    return copy;
}

static struct iovec *lend_parts(struct lender *lender, struct iovec *parts, size_t count,
                                enum use use) {
    if (!parts || count > IOV_MAX || !names_masked(parts, count, 2))
        return parts;
    struct iovec *copy = copy_of(lender, parts, count * sizeof *parts);
    for (size_t i = 0, skipped = 0; i < count; skipped += copy[i++].iov_len) {
        if (!mask_open_alias(copy[i].iov_base) || copy[i].iov_len > SSIZE_MAX)
            continue;
        copy[i].iov_base = lend(lender, copy[i].iov_base, copy[i].iov_len, use);
        lender->newest->skipped = skipped;
    }
    return copy;
}

// Returns `given` if nothing in it is masked, and otherwise `copy`.
static struct msghdr *lend_message(struct lender *lender, struct msghdr *given, struct msghdr *copy,
                                   enum use use) {
    if (!given || ((intptr_t)given < 0 && !mask_open_alias(given)))
        return given;
    enum use beside = use == READ ? READ : CHANGED;
    mask_memmove(copy, given, sizeof *copy);
    copy->msg_name = lend(lender, copy->msg_name, copy->msg_namelen, beside);
    copy->msg_control = lend(lender, copy->msg_control, copy->msg_controllen, beside);
    copy->msg_iov = lend_parts(lender, copy->msg_iov, copy->msg_iovlen, use);
    return lender->newest || mask_open_alias(given) ? copy : given;
}

static void report_message(struct msghdr *given, const struct msghdr *copy) {
    mask_memmove(&given->msg_namelen, &copy->msg_namelen, sizeof copy->msg_namelen);
    mask_memmove(&given->msg_controllen, &copy->msg_controllen, sizeof copy->msg_controllen);
    mask_memmove(&given->msg_flags, &copy->msg_flags, sizeof copy->msg_flags);
}

// The kernel would discard one share, and leave the other.
static long lend_pages(uintptr_t alias, struct shape shape, long *lent) {
    int advice = shape.argument ? (int)lent[shape.argument] : MADV_NORMAL;
    if ((advice == MADV_DONTNEED || advice == MADV_FREE) && alias % PAGE == 0) {
        mask_memset((void *)alias, 0, (lent[1] + PAGE - 1) / PAGE * PAGE);
        lent[shape.argument] = MADV_NORMAL;
    }
    return (long)(alias + MASK_BASE);
}

struct call {
    struct lender lender;
    const long *given;
    long lent[MOST_ARGUMENTS];
    struct msghdr message;
    size_t filled_unit;
};

static long lend_argument(struct call *call, struct shape shape, void *bytes) {
    struct lender *lender = &call->lender;
    if (shape.extent >= STRINGS && !mask_is_open(CONNECTION))
        return (long)bytes;
    if (shape.extent == STRINGS)
        return (long)lend_words(lender, bytes);
    if (shape.extent == IO_VECTOR)
        return (long)lend_parts(lender, bytes, (unsigned)call->given[shape.argument], shape.use);
    if (shape.extent == IO_MESSAGE)
        return (long)lend_message(lender, bytes, &call->message, shape.use);
    // What stays in place is judged by the domains' rules when it is touched.
    uintptr_t alias = shape.use >= KEPT ? mask_alias_of((uintptr_t)bytes)
                                        : (uintptr_t)mask_open_alias(bytes);
    size_t unit, count;
    if (!alias || !extent_of(shape, call->given, (void *)alias, &unit, &count))
        return (long)bytes;
    if (shape.use == PAGED)
        return lend_pages(alias, shape, call->lent);
    if (shape.use == TAKEN)
        mask_memset((void *)alias, 0, unit * count);
    if (shape.use >= KEPT)
        return (long)mask_make_plain(alias, unit * count);
    if (shape.use == FILLED)
        call->filled_unit = unit;
    return (long)lend(lender, bytes, unit * count, shape.use);
}

long loans_call(any_function *function, const struct shape *shapes, long *arguments) {
    size_t room = lender_room();
    char space[room + 1];
    struct call call = {.lender = {space, room}, .given = arguments, .filled_unit = 1};
    long *lent = memcpy(call.lent, arguments, sizeof call.lent);
    bool counts_in_int = false;
    for (size_t i = 0; i < MOST_ARGUMENTS; i++) {
        if (shapes[i].use)
            lent[i] = lend_argument(&call, shapes[i], (void *)arguments[i]);
        counts_in_int |= shapes[i].use == FILLED && shapes[i].extent == BY_INT;
    }
    long result = function(lent[0], lent[1], lent[2], lent[3], lent[4], lent[5]);
    long filled = counts_in_int ? (int)result : result;
    if (lent[1] == (long)&call.message && shapes[1].use == FILLED && filled >= 0)
        report_message((struct msghdr *)arguments[1], &call.message);
    return lender_finish(&call.lender, result, filled > 0 ? filled * call.filled_unit : 0);
}
