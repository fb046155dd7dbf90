// The runtime's only output: lines on standard error, most of which end the process.
#include "runtime.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void say(const char *format, va_list arguments) {
    char line[1024] = "harden: ";
    size_t length = strlen(line);
    vsnprintf(line + length, sizeof line - length - 1, format, arguments);
    // File names must not reach a terminal as escape codes.
    for (; line[length]; length++)
        if (line[length] < ' ' || line[length] > '~')
            line[length] = '?';
    line[length++] = '\n';
    while (write(STDERR_FILENO, line, length) < 0 && errno == EINTR) {
    }
}

void stop_starting(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
    _exit(EXIT_CANNOT_PROTECT);
}

void stop_running(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments);
    va_end(arguments);
    // The program's own handler for the abort could carry on.
    NEXT(signal)(SIGABRT, SIG_DFL);
    abort();
}

void stop_for_violation(uintptr_t instruction, uintptr_t address, bool wrote) {
    Dl_info info;
    struct link_map *image = NULL;
    const char *file = "unknown code";
    if (dladdr1((void *)instruction, &info, (void **)&image, RTLD_DL_LINKMAP)) {
        const char *slash = strrchr(info.dli_fname, '/');
        file = slash ? slash + 1 : info.dli_fname;
        instruction -= image->l_addr;
    }
    const char *place = is_on_protected_stack(address)                      ? "stack"
                        : is_within(sealed.heap, sealed.heap_size, address) ? "heap"
                                                                            : "globals";
    stop_running("violation: the instruction at %s+%#lx %s %#lx in the %s of domain '%s'", file,
                 instruction, wrote ? "wrote to" : "read", address, place, sealed.tables->domain);
}
