// As much of printf and scanf as the runtime's own formats need.
#include "program.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const char digits[] = "0123456789abcdef";

struct conversion {
    bool has_prefix;
    bool is_long;
    size_t width;
    char letter;
    unsigned base;
};

// Reads what follows a `%`, and leaves `format` at its last character.
static struct conversion read_conversion(const char **format) {
    struct conversion conversion = {0};
    while (*++*format && strchr("#lz0123456789", **format)) {
        conversion.has_prefix |= **format == '#';
        conversion.is_long |= **format == 'l' || **format == 'z';
        if (**format >= '0' && **format <= '9')
            conversion.width = 10 * conversion.width + (**format - '0');
    }
    conversion.letter = **format;
    conversion.base = **format == 'x' ? 16 : 10;
    return conversion;
}

struct output {
    char *text;
    size_t size;
    size_t length;
};

static void put(struct output *output, char character) {
    if (++output->length < output->size)
        output->text[output->length - 1] = character;
}

static void put_text(struct output *output, const char *text) {
    while (*text)
        put(output, *text++);
}

static void put_number(struct output *output, unsigned long number, unsigned base) {
    unsigned long power = 1;
    while (number / power >= base)
        power *= base;
    for (; power; power /= base)
        put(output, digits[number / power % base]);
}

int vsnprintf(char *text, size_t size, const char *format, va_list arguments) {
    struct output output = {text, size, 0};
    for (; *format; format++) {
        if (*format != '%') {
            put(&output, *format);
            continue;
        }
        struct conversion conversion = read_conversion(&format);
        if (conversion.letter == 's') {
            put_text(&output, va_arg(arguments, const char *));
            continue;
        }
        long number = conversion.is_long         ? va_arg(arguments, long)
                      : conversion.letter == 'd' ? va_arg(arguments, int)
                                                 : (long)va_arg(arguments, unsigned);
        bool is_negative = conversion.letter == 'd' && number < 0;
        put_text(&output, is_negative ? "-" : conversion.has_prefix && number ? "0x" : "");
        put_number(&output, is_negative ? -(unsigned long)number : (size_t)number, conversion.base);
    }
    if (size)
        text[output.length < size ? output.length : size - 1] = '\0';
    return (int)output.length;
}

int snprintf(char *text, size_t size, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(text, size, format, arguments);
    va_end(arguments);
    return length;
}

int dprintf(int file, const char *format, ...) {
    char line[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    return (int)write(file, line, strlen(line));
}

// Each of these two returns where the field ends.
static const char *scan_word(const char *text, size_t most, char *word) {
    for (; most && *text && *text != ' '; most--)
        *word++ = *text++;
    *word = '\0';
    return text;
}

static const char *scan_number(const char *text, struct conversion conversion, void *result) {
    unsigned long number = 0;
    for (const char *digit; (digit = strchr(digits, *text)) && digit < digits + conversion.base;
         text++)
        number = number * conversion.base + (digit - digits);
    memcpy(result, &number, conversion.is_long ? sizeof(long) : sizeof(int));
    return text;
}

int sscanf(const char *text, const char *format, ...) {
    int count = 0;
    va_list arguments;
    va_start(arguments, format);
    for (; *format && (*format == '%' || *format == *text); format++) {
        const char *start = text++;
        if (*format != '%')
            continue;
        struct conversion conversion = read_conversion(&format);
        void *result = va_arg(arguments, void *);
        text = conversion.letter == 's' ? scan_word(start, conversion.width, result)
                                        : scan_number(start, conversion, result);
        if (text == start)
            break;
        count++;
    }
    va_end(arguments);
    return count;
}

// Those that taking a key or opening the log is likely to end in.
char *strerror(int error) {
    static char *const texts[] = {
        [EPERM] = "Operation not permitted",  [ENOENT] = "No such file or directory",
        [EACCES] = "Permission denied",       [EINVAL] = "Invalid argument",
        [ENOSPC] = "No space left on device", [EROFS] = "Read-only file system",
        [ENOSYS] = "Function not implemented"};
    static char other[sizeof "error -2147483648"];
    if ((size_t)error < sizeof texts / sizeof *texts && texts[error])
        return texts[error];
    snprintf(other, sizeof other, "error %d", error);
    return other;
}
