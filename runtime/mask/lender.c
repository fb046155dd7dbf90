// Makes the plain copies of `loans.h`, and takes them back.
#include "loans.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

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
    filled = loan->filled ? *loan->filled : filled;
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
            pages_unmap(loan->bytes - PAGE, PAGE + loan->size);
    }
    errno = error;
    return translated;
}
