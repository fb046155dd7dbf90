// A stdio buffer keeps the text of a key file, and the C library frees it without wiping it.
#include "heap.h"

#include <errno.h>
#include <stdio.h>
#include <stdio_ext.h>
#include <string.h>

enum { BUFFER_SIZE = 4096 };

// glibc's _IO_USER_BUF and _IO_IS_FILEBUF. A stream in memory never sets its descriptor.
enum { BUFFER_IS_THE_USERS = 1, IS_FILE = 0x2000 };

// A buffer lies this far into its object, which tells it from one that a library supplied.
enum { BUFFER_OFFSET = 7 };

static void release_buffer(char *buffer) {
    if (heap_holds(buffer) && (uintptr_t)buffer % _Alignof(max_align_t) == BUFFER_OFFSET)
        call_service(SERVICE_FREE, buffer - BUFFER_OFFSET, 0, CONNECTION);
}

// Files that a library opens for reading are buffered in the protected heap. Others are not, since
// `exit` would flush them from outside the domain.
EXPORT FILE *harden_fopen(const char *path, const char *mode) {
    FILE *file = fopen(path, mode);
    if (!file || __fwritable(file))
        return file;
    char *buffer = real_of(heap_allocate(CONNECTION, BUFFER_OFFSET + BUFFER_SIZE));
    if (!buffer) {
        NEXT(fclose)(file);
        errno = ENOMEM;
        return NULL;
    }
    setvbuf(file, buffer + BUFFER_OFFSET, _IOFBF, BUFFER_SIZE);
    return file;
}

EXPORT int harden_setvbuf(FILE *file, char *buffer, int mode, size_t size) {
    char *old = file->_IO_buf_base;
    int result = setvbuf(file, buffer, mode, size);
    if (file->_IO_buf_base != old)
        release_buffer(old);
    return result;
}

EXPORT void harden_setbuf(FILE *file, char *buffer) {
    harden_setvbuf(file, buffer, buffer ? _IOFBF : _IONBF, BUFSIZ);
}

// Also the program's `fclose`, since it may open a key file and pass the stream to the library.
static int close_and_wipe(FILE *file) {
    char *buffer = file->_IO_buf_base;
    int error = 0;
    if (buffer && (file->_flags & (BUFFER_IS_THE_USERS | IS_FILE)) == IS_FILE &&
        file->_fileno >= 0) {
        if (__fpending(file) && fflush(file) != 0)
            error = errno;
        else
            explicit_bzero(buffer, file->_IO_buf_end - buffer);
    }
    int result = NEXT(fclose)(file);
    release_buffer(buffer);
    if (error)
        errno = error;
    return error ? EOF : result;
}

EXPORT int harden_fclose(FILE *file) {
    return close_and_wipe(file);
}

EXPORT int fclose(FILE *file) {
    return close_and_wipe(file);
}
