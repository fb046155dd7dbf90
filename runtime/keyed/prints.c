// Checks the strings that `printf` and its kin are given, and the buffers that they fill.
#include "ranges.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the forms under _FORTIFY_SOURCE.
#pragma GCC visibility push(default)
int __vfprintf_chk(FILE *file, int flag, const char *format, va_list arguments);
int __vsprintf_chk(char *to, int flag, size_t room, const char *format, va_list arguments);
int __vsnprintf_chk(char *to, size_t size, int flag, size_t room, const char *format,
                    va_list arguments);
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier)

// It stops at a directive that it does not know, and at numbered arguments.
static void reads_arguments(const char *format, va_list given) {
    va_list arguments;
    va_copy(arguments, given);
    reads_string(format);
    while ((format = strchr(format, '%'))) {
        long precision = -1;
        bool is_long = false, is_wide = false;
        for (format++; *format && strchr("#0- +'I123456789*.hlqLjzZt", *format); format++) {
            is_long |= *format == 'L' || *format == 'q' || (*format == 'l' && is_wide);
            is_wide |= *format == 'l';
            if (*format == '.' && format[1] != '*')
                precision = strtol(format + 1, NULL, 10);
            if (*format == '*' && (format[1] < '0' || format[1] > '9')) {
                int number = va_arg(arguments, int);
                precision = format[-1] == '.' ? number : precision;
            }
        }
        if (!*format || !strchr("%msdiouxXcCSpnaAeEfFgG", *format))
            break;
        if (strchr("aAeEfFgG", *format)) {
            // NOLINTNEXTLINE(bugprone-branch-clone): the types differ.
            is_long ? (void)va_arg(arguments, long double) : (void)va_arg(arguments, double);
        } else if (*format != '%' && *format != 'm') {
            const char *text = va_arg(arguments, const char *);
            if (*format == 's' && !is_wide && is_keyed((uintptr_t)text))
                reads_text(text, precision < 0 ? PTRDIFF_MAX : precision);
        }
        format++;
    }
    va_end(arguments);
}

// A size may be larger than the object, as long as the text is not.
static void fills(char *to, size_t most, const char *format, va_list given) {
    reads_arguments(format, given);
    uintptr_t address = (uintptr_t)to;
    if (!most || !is_keyed(address))
        return;
    writes(to, 1);
    struct object object = object_at(address);
    if (!object.slab || most <= object_start(object) + padded_size(object_size(object)) - address)
        return;
    va_list arguments;
    va_copy(arguments, given);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    writes(to, size < most ? size : most);
}

// Defines both the variadic form and the one that takes a list. The last parameter is the format.
#define PRINTS(variadic, listed, parameters, checks, call)                                         \
    STAND_IN(int, listed, (LIST parameters, va_list list)) {                                       \
        checks;                                                                                    \
        return call;                                                                               \
    }                                                                                              \
    STAND_IN(int, variadic, (LIST parameters, ...)) {                                              \
        va_list list;                                                                              \
        va_start(list, format);                                                                    \
        checks;                                                                                    \
        int result = call;                                                                         \
        va_end(list);                                                                              \
        return result;                                                                             \
    }

PRINTS(printf, vprintf, (const char *format), reads_arguments(format, list), vprintf(format, list))
PRINTS(__printf_chk, __vprintf_chk, (int flag, const char *format), reads_arguments(format, list),
       __vfprintf_chk(stdout, flag, format, list))
PRINTS(fprintf, vfprintf, (FILE * file, const char *format), reads_arguments(format, list),
       vfprintf(file, format, list))
PRINTS(__fprintf_chk, __vfprintf_chk, (FILE * file, int flag, const char *format),
       reads_arguments(format, list), __vfprintf_chk(file, flag, format, list))
PRINTS(dprintf, vdprintf, (int file, const char *format), reads_arguments(format, list),
       vdprintf(file, format, list))
PRINTS(sprintf, vsprintf, (char *to, const char *format), fills(to, SIZE_MAX, format, list),
       vsprintf(to, format, list))
PRINTS(__sprintf_chk, __vsprintf_chk, (char *to, int flag, size_t room, const char *format),
       fills(to, SIZE_MAX, format, list), __vsprintf_chk(to, flag, room, format, list))
PRINTS(snprintf, vsnprintf, (char *to, size_t size, const char *format),
       fills(to, size, format, list), vsnprintf(to, size, format, list))
PRINTS(__snprintf_chk, __vsnprintf_chk,
       (char *to, size_t size, int flag, size_t room, const char *format),
       fills(to, size, format, list), __vsnprintf_chk(to, size, flag, room, format, list))
