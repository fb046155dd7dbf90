// What the runtime's files share.
#pragma once

#include "layout.h"
#include "next.h"
#include "tables.h"

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>

#define EXPORT __attribute__((visibility("default")))

// Nothing here is shared with other files unless it says so, which spares a table look-up.
#pragma GCC visibility push(hidden)

enum { PAGE = 4096 };

// Set at start-up and read-only from then on, so that a stray write cannot redirect a gate.
struct __attribute__((aligned(PAGE))) sealed {
    uint32_t key_bits; // The domain's two bits in PKRU.
    uint32_t other_bits;
    uint32_t open; // What those two bits must be inside the domain, and outside it.
    uint32_t closed;
    uint32_t gate_count;
    uint32_t vectors;
    const struct table_gate *gates;
    char *stacks;
    size_t stacks_size;
    uintptr_t biases[MOST_IMAGES];
    char *heap;
    size_t heap_size;
    const struct tables *tables;
    const struct table_image *images;
    const uint16_t *root_index;
    const struct table_edge *edges;
    uintptr_t cookie;
    unsigned pkru_offset; // In an XSAVE area.
    int key;
};

extern struct sealed sealed;

// What a gate saves on the caller's stack.
struct gate_frame {
    uintptr_t arguments[3];
    uintptr_t r15, r14, r13, r12, rbx, rbp;
    uintptr_t return_address;
};

enum { VERDICT_NONE, VERDICT_ORDINARY, VERDICT_PROTECT };

struct thread {
    bool inside;
    uint8_t verdict; // The heap for the next allocation, if the library's call has named it.
    char *top;       // Where the next gate starts the protected stack; NULL until the first one.
    struct gate_frame *caller;
    struct heap_cache *cache;          // Lies at the top of the protected stack's mapping.
    struct interruption *interruption; // The newest signal that arrived inside the domain.
};

extern __thread struct thread thread __attribute__((tls_model("initial-exec")));

static inline bool is_within(const void *start, size_t size, uintptr_t address) {
    return address - (uintptr_t)start < size;
}

static inline bool is_on_protected_stack(uintptr_t address) {
    return is_within(sealed.stacks, sealed.stacks_size, address);
}

// gate.S
void harden_gate(void);
void close_domain(void);
// Abandons the domain, and calls `function` as if the newest gate's caller had.
_Noreturn void leave_domain(void *first, long second, void *function);
extern const char gate_copy_start[], gate_copy_end[];

// Runs inside the domain, through gate 0.
enum service {
    SERVICE_FREE,
    SERVICE_REALLOCATE,
    SERVICE_SIZE,
    SERVICE_END_THREAD,
    SERVICE_LOCK,
    SERVICE_JUMP
};
void *call_service(enum service service, void *object, size_t size);
void *run_service(enum service service, void *object, size_t size);

// pages.c
char *pages_reserve(size_t *size, unsigned share_of_limit, uintptr_t hint);
bool pages_protect(void *start, size_t size);
void pages_lock(void *start, size_t size);
void pages_release(void *start, size_t size);

// start.c, and the steps that it takes.
uintptr_t random_word(void);
void images_start(void);
void images_lock_globals(void);
void allocator_start(void);
void threads_start(void);
void system_start(void);

// threads.c
void thread_first_gate(void);

// jumps.c
struct jump;
_Noreturn void jump_inside(const struct jump *jump);

// stop.c
enum { EXIT_CANNOT_PROTECT = 126 };
void say(const char *format, va_list arguments);
_Noreturn void stop_starting(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void stop_running(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void stop_for_violation(uintptr_t instruction, uintptr_t address, bool wrote);

#pragma GCC visibility pop
