// The runtime inside a statically linked program. The files here stand in for the parts of ld.so
// and of the C library that the shared sources use, since the program may have none of them.
#pragma once

#include "../runtime.h"

#include <link.h>

#pragma GCC visibility push(hidden)

enum { MOST_FUNCTIONS = 48, FUNCTION_NAME_SIZE = 28 };

// `src/embedded.rs` writes this, and start-up makes it read-only. Addresses are those of the file.
struct program {
    uint32_t is_started;  // Until then, each hook leads straight to the program's own function.
    int32_t errno_offset; // From the thread pointer.
    uint64_t runtime_address;
    // Until the runtime has started, stubs take this for a thread's level, and so skip their gates.
    int32_t no_level_offset;
    uint32_t no_level;
    struct program_function {
        char name[FUNCTION_NAME_SIZE];
        int32_t distance; // From the runtime. For a function with a hook, this leads past the hook.
    } functions[MOST_FUNCTIONS];
};

// loader.c
// Returns where the program's entry point goes on.
void *program_prepare(void);
// NULL if the program has no such function.
void *program_function(const char *name);

// The look-up is made once. `name` is also the name of a declaration with the function's type.
#define ORIGINAL_AS(name, declared)                                                                \
    ({                                                                                             \
        static __typeof__(&(declared)) found;                                                      \
        found ? found : (found = program_function(name));                                          \
    })
#define ORIGINAL(name) ORIGINAL_AS(#name, name)

// kernel.c. What `dlsym` gives where the program has none of its own.
void *kernel_function(const char *name);

#pragma GCC visibility pop
