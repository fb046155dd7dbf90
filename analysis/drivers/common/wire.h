// What the drivers of TLS libraries share: a client and a server talk within one process.
#pragma once

#include "common.h"

// Like CALL, and 0 if this build of the library lacks the function.
#define TRY(name, ...) (find_symbol(name) ? CALL(name, __VA_ARGS__) : 0)

// The result of a function that returns an `int`, which its caller may ignore.
static inline int as_int(intptr_t result) {
    return (int)result;
}

static inline void *as_pointer(intptr_t result) {
    return (void *)result;
}

// Zeroed memory of the driver's, large enough for any context that a caller allocates.
void *new_state(void);

// Two connected sockets that never block.
void wire_open(int ends[2], bool datagrams);
void wire_close(const int ends[2]);

// What is sent is public. Libraries encrypt records in functions that no model can name.
long wire_send(int end, const void *bytes, size_t size);

// Both give -1 if nothing has arrived. The first tells the tracer that a peer fills this object,
// which then stays ordinary. The second is for objects that must be protected all the same.
long wire_receive(int end, void *bytes, size_t size);
long wire_receive_beside_secrets(int end, void *bytes, size_t size);

// Public bytes that programs read inside an object that also holds secrets.
void look_at_field(const void *bytes, size_t size);
