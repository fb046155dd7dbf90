// How many bytes an argument of the C library names.
#include "loans.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>

enum { KERNEL_TERMIOS_SIZE = 36, THREAD_NAME_SIZE = 16 };

// The oldest requests do not have their size in their number.
static size_t request_size(unsigned request) {
    // clang-format off
    switch (request) {
    case TCGETS: case TCSETS: case TCSETSW: case TCSETSF:
        return KERNEL_TERMIOS_SIZE;
    case TIOCGWINSZ: case TIOCSWINSZ:
        return sizeof(struct winsize);
    case FIONREAD: case FIONBIO: case FIOASYNC: case TIOCOUTQ: case TIOCGPGRP: case TIOCSPGRP:
    case TIOCGSID: case TIOCPKT: case TIOCMGET ... TIOCMSET: case FIOSETOWN ... SIOCATMARK:
    case BLKROGET: case BLKSSZGET:
        return sizeof(int);
    case BLKGETSIZE:
        return sizeof(long);
    case SIOCGIFNAME: case SIOCGIFFLAGS ... SIOCGIFINDEX:
        return sizeof(struct ifreq);
    default:
        return _IOC_SIZE(request);
    }
    // clang-format on
}

static size_t command_size(int command) {
    bool is_lock = (command >= F_GETLK && command <= F_SETLKW) ||
                   (command >= F_OFD_GETLK && command <= F_OFD_SETLKW);
    return is_lock ? sizeof(struct flock) : sizeof(struct f_owner_ex);
}

static size_t option_size(int option) {
    return option == PR_SET_NAME || option == PR_GET_NAME                   ? THREAD_NAME_SIZE
           : option == PR_GET_PDEATHSIG || option == PR_GET_CHILD_SUBREAPER ? sizeof(int)
                                                                            : 0;
}

static long length_at(const socklen_t *pointer) {
    int length = -1;
    if (pointer)
        mask_memmove(&length, pointer, sizeof length);
    return length;
}

static long count_of(struct shape shape, const long *arguments, const void *bytes) {
    long given = arguments[shape.argument];
    switch (shape.extent) {
    case BY_SIZE:
        return given;
    case BY_INT:
        return (int)given;
    case BY_PRODUCT:
        return arguments[shape.argument + 1];
    case BY_POINTER:
        return length_at((const socklen_t *)given);
    case BY_BITS:
        return ((int)given + 63L) >> 6;
    case BY_REQUEST:
        return (long)request_size(given) ?: -1;
    case BY_COMMAND:
        return (long)command_size((int)given);
    case BY_OPTION:
        return (long)option_size((int)given) ?: -1;
    case STRING:
        return (long)mask_strlen(bytes) + 1;
    default:
        return 1;
    }
}

bool extent_of(struct shape shape, const long *arguments, const void *bytes, size_t *unit,
               size_t *count) {
    long units = count_of(shape, arguments, bytes), total;
    *unit = shape.extent == BY_PRODUCT ? (size_t)arguments[shape.argument] : shape.unit;
    *count = units;
    return units >= 0 && !__builtin_mul_overflow(*unit, units, &total);
}
