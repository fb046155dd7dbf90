// Follows the shapes of a call's arguments to the masked bytes, and makes the call.
#include "loans.h"

#include <limits.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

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

static bool is_masked_message(struct msghdr *message) {
    return mask_open_alias(message->msg_name) || mask_open_alias(message->msg_control) ||
           (message->msg_iov && message->msg_iovlen <= IOV_MAX &&
            names_masked(message->msg_iov, message->msg_iovlen, 2));
}

// A single message lacks the last field of one in an array.
static struct mmsghdr *lend_messages(struct lender *lender, struct mmsghdr *given, size_t count,
                                     bool is_array, enum use use) {
    bool is_masked = mask_open_alias(given);
    for (size_t i = 0; (intptr_t)given > 0 && i < count && !is_masked; i++)
        is_masked = is_masked_message(&given[i].msg_hdr);
    if (!is_masked)
        return given;
    struct mmsghdr *copy =
        copy_of(lender, given, is_array ? count * sizeof *given : sizeof given->msg_hdr);
    enum use beside = use == READ ? READ : CHANGED;
    for (size_t i = 0; i < count; i++) {
        struct msghdr *one = &copy[i].msg_hdr;
        const struct loan *earlier = lender->newest;
        one->msg_name = lend(lender, one->msg_name, one->msg_namelen, beside);
        one->msg_control = lend(lender, one->msg_control, one->msg_controllen, beside);
        one->msg_iov = lend_parts(lender, one->msg_iov, one->msg_iovlen, use);
        if (!is_array)
            break;
        copy[i].msg_len = 0;
        for (struct loan *loan = lender->newest; loan != earlier; loan = loan->older)
            loan->filled = &copy[i].msg_len;
    }
    return copy;
}

#define REPORT(field) mask_memmove(&given[i].field, &copy[i].field, sizeof copy[i].field)

static void report_messages(struct mmsghdr *given, const struct mmsghdr *copy, struct shape shape,
                            long result) {
    bool is_array = shape.extent == IO_MESSAGES;
    for (int i = 0; given != copy && i < (is_array ? (int)result : result >= 0); i++) {
        if (is_array)
            REPORT(msg_len);
        if (shape.use == READ)
            continue;
        REPORT(msg_hdr.msg_namelen);
        REPORT(msg_hdr.msg_controllen);
        REPORT(msg_hdr.msg_flags);
    }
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

// A store to a neighbour would mask a whole word again, so a stream's buffer gives up its odd ends.
static long lend_in_place(uintptr_t alias, size_t size, struct shape shape, long *lent) {
    enum { WORD = sizeof(uint64_t) };
    size_t skipped = -alias % WORD;
    if (shape.extent == BY_SIZE) {
        size = size < skipped ? 0 : (size - skipped) / WORD * WORD;
        alias += skipped;
        lent[shape.argument] = (long)size;
    } else if (skipped) {
        stop_running("a lock or a stream's buffer in masked memory is not aligned to 8 bytes; "
                     "harden the program without --mask");
    }
    if (shape.use == TAKEN)
        mask_memset((void *)alias, 0, size);
    return (long)mask_make_plain(alias, size);
}

struct call {
    struct lender lender;
    const long *given;
    long lent[MOST_ARGUMENTS];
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
        return (long)lend_messages(lender, bytes, 1, false, shape.use);
    unsigned messages = call->given[shape.argument];
    if (shape.extent == IO_MESSAGES)
        return (long)lend_messages(lender, bytes, messages < IOV_MAX ? messages : IOV_MAX, true,
                                   shape.use);
    // What stays in place is judged by the domains' rules when it is touched.
    uintptr_t alias =
        shape.use >= KEPT ? mask_alias_of((uintptr_t)bytes) : (uintptr_t)mask_open_alias(bytes);
    size_t unit, count;
    if (!alias || !extent_of(shape, call->given, (void *)alias, &unit, &count))
        return (long)bytes;
    mask_thread_ready();
    if (shape.use == PAGED)
        return lend_pages(alias, shape, call->lent);
    if (shape.use >= KEPT)
        return lend_in_place(alias, unit * count, shape, call->lent);
    if (shape.use == FILLED)
        call->filled_unit = unit;
    return (long)lend(lender, bytes, unit * count, shape.use);
}

long loans_call(any_function *function, const struct shape *shapes, long *arguments) {
    long result;
    if (reads_try(shapes[0], arguments, &result))
        return result;
    size_t room = lender_room();
    char space[room + 1];
    struct call call = {.lender = {space, room, NULL}, .given = arguments, .filled_unit = 1};
    long *lent = memcpy(call.lent, arguments, sizeof call.lent);
    bool counts_in_int = false;
    for (size_t i = 0; i < MOST_ARGUMENTS; i++) {
        if (shapes[i].use)
            lent[i] = lend_argument(&call, shapes[i], (void *)arguments[i]);
        counts_in_int |= shapes[i].use == FILLED && shapes[i].extent == BY_INT;
    }
    result = function(lent[0], lent[1], lent[2], lent[3], lent[4], lent[5]);
    long filled = counts_in_int ? (int)result : result;
    if (shapes[1].extent >= IO_MESSAGE)
        report_messages((void *)arguments[1], (void *)lent[1], shapes[1], result);
    return lender_finish(&call.lender, result, filled > 0 ? filled * call.filled_unit : 0);
}
