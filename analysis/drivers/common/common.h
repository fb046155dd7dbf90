// What all built-in drivers share.
//
// A driver teaches the tracer two things: where secrets go, and which of the library's objects a
// program may read for itself. So whenever a call hands out bytes, the driver must `look` at them,
// or the plan could protect memory that real programs read.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

// These stop the driver when a call fails, since a path that did not run leaves secrets unseen.
#define MUST(call) ((call) > 0 ? (void)0 : failed(#call, __FILE__, __LINE__))
#define ZERO(call) ((int)(call) == 0 ? (void)0 : failed(#call, __FILE__, __LINE__))
#define MADE(call) ((__typeof__(call))made((const void *)(call), #call, __FILE__, __LINE__))

_Noreturn void failed(const char *call, const char *file, int line);
void *made(const void *object, const char *call, const char *file, int line);
// A driver may define this, to add what the library says.
void explain_failure(void);

void look(const void *bytes, size_t size);
void look_at_text(const char *text);

// Files in `secret/` hold long-term secrets, and those in `connection/` connection secrets.
// Writing creates the folder. Reading returns how many bytes there were, at most `size`.
void write_file(const char *path, const void *bytes, size_t size);
void write_random_file(const char *path, size_t size);
size_t read_file(const char *path, void *bytes, size_t size);

struct step {
    const char *name;
    void (*run)(void);
};

// The body of `main`: runs the step that the only argument names.
int run_step(int argc, char **argv, const struct step *steps, size_t count);

// Libraries are loaded at run time, so that building harden needs neither them nor their headers.
// False if the library is not among those to be traced.
bool load_library(const char *soname);
// NULL if this build of the library lacks the symbol.
void *find_symbol(const char *name);
// Stops the driver instead.
void *need_symbol(const char *name);

// A function for which the driver declares a prototype: `FUNCTION(crypt)(phrase, salt)`.
#define FUNCTION(name) ((__typeof__(&(name)))need_symbol(#name))

// A function with up to 12 integers and pointers, by a name that may be computed:
// `CALL("crypt", phrase, salt)`. Cast the result, since an `int` fills only half of it.
#define CALL(...) CALL_PADDED(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
#define CALL_PADDED(name, a, b, c, d, e, f, g, h, i, j, k, l, ...)                                 \
    ((intptr_t(*)(intptr_t, ...))need_symbol(name))(                                               \
        (intptr_t)(a), (intptr_t)(b), (intptr_t)(c), (intptr_t)(d), (intptr_t)(e), (intptr_t)(f),  \
        (intptr_t)(g), (intptr_t)(h), (intptr_t)(i), (intptr_t)(j), (intptr_t)(k), (intptr_t)(l))
