// What the runtime says: single lines on standard error, mostly just before it ends the process.
#include "runtime.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void say_list(const char *format, va_list arguments) {
    char line[1024] = "harden: ";
    size_t length = strlen(line);
    vsnprintf(line + length, sizeof line - length - 1, format, arguments);
    // File names must not reach a terminal as escape codes.
    for (; line[length]; length++)
        if (line[length] < ' ' || line[length] > '~')
            line[length] = '?';
    line[length++] = '\n';
    while (KERNEL(write, STDERR_FILENO, line, length) < 0 && errno == EINTR) {
    }
}

void say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say_list(format, arguments);
    va_end(arguments);
}

void stop_starting(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say_list(format, arguments);
    va_end(arguments);
    _exit(EXIT_CANNOT_PROTECT);
}

void stop_running(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say_list(format, arguments);
    va_end(arguments);
    // The program's own handler for the abort could carry on.
    NEXT(signal)(SIGABRT, SIG_DFL);
    abort();
}
