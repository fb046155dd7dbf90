// Checks the buffers that are given to the C library's functions for input and output.
#include "ranges.h"

#include <limits.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/uio.h>

static void moves(const struct iovec *parts, size_t count, unsigned how) {
    if (!parts || count > IOV_MAX)
        return;
    reads(parts, count * sizeof *parts);
    for (; count--; parts++)
        check(parts->iov_base, parts->iov_len, how);
}

static void moves_message(const struct msghdr *message, unsigned how) {
    if (!message)
        return;
    reads(message, sizeof *message);
    check(message->msg_control, message->msg_controllen, how);
    moves(message->msg_iov, message->msg_iovlen, how);
}

FORTIFIED(ssize_t, read, (int file, void *to, size_t size), (file, to, size), writes(to, size))
CHECKED(ssize_t, write, (int file, const void *from, size_t size), (file, from, size),
        reads(from, size))

#define AT_OFFSET(suffix)                                                                          \
    FORTIFIED(ssize_t, pread##suffix, (int file, void *to, size_t size, off_t at),                 \
              (file, to, size, at), writes(to, size))                                              \
    CHECKED(ssize_t, pwrite##suffix, (int file, const void *from, size_t size, off_t at),          \
            (file, from, size, at), reads(from, size))                                             \
    CHECKED(ssize_t, preadv##suffix, (int file, const struct iovec *parts, int count, off_t at),   \
            (file, parts, count, at), moves(parts, count, WRITES))                                 \
    CHECKED(ssize_t, pwritev##suffix, (int file, const struct iovec *parts, int count, off_t at),  \
            (file, parts, count, at), moves(parts, count, 0))
AT_OFFSET()
AT_OFFSET(64)

CHECKED(ssize_t, readv, (int file, const struct iovec *parts, int count), (file, parts, count),
        moves(parts, count, WRITES))
CHECKED(ssize_t, writev, (int file, const struct iovec *parts, int count), (file, parts, count),
        moves(parts, count, 0))
CHECKED(ssize_t, recv, (int file, void *to, size_t size, int flags), (file, to, size, flags),
        writes(to, size))
CHECKED(ssize_t, __recv_chk, (int file, void *to, size_t size, size_t room, int flags),
        (file, to, size, room, flags), writes(to, size))
CHECKED(ssize_t, recvfrom, (int file, void *to, size_t size, int flags, void *peer, void *length),
        (file, to, size, flags, peer, length), writes(to, size))
CHECKED(ssize_t, send, (int file, const void *from, size_t size, int flags),
        (file, from, size, flags), reads(from, size))
CHECKED(ssize_t, sendto,
        (int file, const void *from, size_t size, int flags, const void *peer, socklen_t length),
        (file, from, size, flags, peer, length), reads(from, size))
CHECKED(ssize_t, recvmsg, (int file, struct msghdr *message, int flags), (file, message, flags),
        moves_message(message, WRITES))
CHECKED(ssize_t, sendmsg, (int file, const struct msghdr *message, int flags),
        (file, message, flags), moves_message(message, 0))
CHECKED(ssize_t, getrandom, (void *to, size_t size, unsigned flags), (to, size, flags),
        writes(to, size))
CHECKED(int, puts, (const char *text), (text), reads_string(text))

#define ON_STREAM(suffix)                                                                          \
    CHECKED(size_t, fread##suffix, (void *to, size_t size, size_t count, FILE *file),              \
            (to, size, count, file), writes(to, product(count, size)))                             \
    CHECKED(size_t, __fread##suffix##_chk,                                                         \
            (void *to, size_t room, size_t size, size_t count, FILE *file),                        \
            (to, room, size, count, file), writes(to, product(count, size)))                       \
    CHECKED(size_t, fwrite##suffix, (const void *from, size_t size, size_t count, FILE *file),     \
            (from, size, count, file), reads(from, product(count, size)))                          \
    CHECKED(char *, fgets##suffix, (char *to, int size, FILE *file), (to, size, file),             \
            writes(to, size > 0 ? size : 0))                                                       \
    CHECKED(char *, __fgets##suffix##_chk, (char *to, size_t room, int size, FILE *file),          \
            (to, room, size, file), writes(to, size > 0 ? size : 0))                               \
    CHECKED(int, fputs##suffix, (const char *text, FILE *file), (text, file), reads_string(text))
ON_STREAM()
ON_STREAM(_unlocked)
