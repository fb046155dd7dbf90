// Reads from a stream's buffer straight to masked memory. A plain loan in between would show a host
// the text of a key file being written over itself.
#include "loans.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/single_threaded.h>

// NOLINTNEXTLINE(bugprone-reserved-identifier): glibc exports it, for `getc` to be inlined.
int __underflow(FILE *stream) __attribute__((visibility("default")));

static size_t take(FILE *stream, char *to, size_t size, bool is_line) {
    size_t done = 0;
    for (const char *end = NULL; done < size && !end;) {
        if (stream->_IO_read_ptr >= stream->_IO_read_end && __underflow(stream) == EOF)
            break;
        size_t part = stream->_IO_read_end - stream->_IO_read_ptr;
        part = part < size - done ? part : size - done;
        end = is_line ? memchr(stream->_IO_read_ptr, '\n', part) : NULL;
        part = end ? (size_t)(end + 1 - stream->_IO_read_ptr) : part;
        mask_memmove(to + done, stream->_IO_read_ptr, part);
        stream->_IO_read_ptr += part;
        done += part;
    }
    return done;
}

// Only an error that is new fails the call.
static bool take_line(FILE *stream, char *to, size_t size) {
    int old_error = stream->_flags & _IO_ERR_SEEN;
    stream->_flags &= ~_IO_ERR_SEEN;
    size_t done = take(stream, to, size - 1, true);
    bool is_read = done && (!ferror_unlocked(stream) || errno == EAGAIN);
    stream->_flags |= old_error;
    if (is_read)
        mask_memset(to + done, 0, 1);
    return is_read;
}

bool reads_try(struct shape shape, const long *arguments, long *result) {
    bool is_line = shape.use == LINE && shape.extent == BY_INT;
    bool is_items = shape.use == FILLED && shape.extent == BY_PRODUCT;
    // With threads the stream would need a lock, and that a way out for one that is cancelled.
    if (!(is_line || is_items) || !__libc_single_threaded)
        return false;
    char *alias = mask_open_alias((void *)arguments[0]);
    FILE *stream = (FILE *)arguments[shape.argument + 1 + is_items];
    size_t unit, count;
    if (!alias || !extent_of(shape, arguments, alias, &unit, &count))
        return false;
    // A fortified form has the room as its second argument, and fails by itself.
    size_t size = unit * count;
    if (size < 2 || (shape.argument > 1 && size > (size_t)arguments[1]))
        return false;
    // The kernel itself fills the loan of an unbuffered stream.
    if (is_items && stream->_IO_buf_end - stream->_IO_buf_base == 1)
        return false;
    if (is_line)
        *result = take_line(stream, alias, size) ? arguments[0] : 0;
    else
        *result = (long)(take(stream, alias, size, false) / unit);
    return true;
}
