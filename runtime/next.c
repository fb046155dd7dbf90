#include "next.h"

#include "runtime.h"

#include <dlfcn.h>

void *next_functions[NEXT_COUNT];

#define NEXT_NAME(name) #name,

void *next_find(enum next_index index) {
    static const char *const names[] = {INTERPOSED(NEXT_NAME)};
    // The C library comes first in the search order when a hardened library is loaded late.
    void *function = dlsym(RTLD_NEXT, names[index]);
    if (!function)
        function = dlsym(RTLD_DEFAULT, names[index]);
    return next_functions[index] = function;
}
