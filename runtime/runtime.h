// What the runtime's files share.
#pragma once

#include "kernel_call.h"
#include "layout.h"
#include "next.h"
#include "tables.h"

#include <stdbool.h>
#include <stddef.h>

#define EXPORT __attribute__((visibility("default")))

// Nothing here is shared with other files unless it says so, which spares a table look-up.
#pragma GCC visibility push(hidden)

enum { PAGE = 4096, MOST_STACKS = 1 << 16 };

// Each has a key, a heap and a stack for each thread. It is open at the levels above its number.
enum domain { CONNECTION, LONG_TERM, DOMAINS };

struct tree {
    const uint16_t *index;
    const struct table_edge *edges;
};

struct span {
    const char *start;
    size_t size;
};

// Set at start-up and read-only from then on, so that a stray write cannot redirect a gate.
struct __attribute__((aligned(PAGE))) sealed {
    uint32_t key_bits; // The two bits of each domain in PKRU.
    uint32_t other_bits;
    uint32_t closed; // What those bits must be at each level.
    uint32_t connection;
    uint32_t open;
    uint32_t gate_count;
    const struct table_gate *gates;
    char *stacks;
    size_t stacks_size;
    uint32_t vectors;
    bool uses_permissions; // In place of keys; see `permissions.h`.
    uintptr_t biases[MOST_IMAGES];
    uint32_t program_bits; // Those of the key that the sandbox closes, if there is one.
    char *heaps;
    size_t heap_size;
    size_t label_sizes[DOMAINS];
    const struct tables *tables;
    const struct table_image *images;
    struct tree trees[DOMAINS];
    const struct table_permit *permits;
    const struct own_tables *own;
    uint32_t own_sizes[MOST_IMAGES]; // Of each own file, once it is loaded.
    struct tree own_tree;            // Without edges if nothing is protected by its chain.
    const struct table_permit *own_permits;
    const char *own_names;
    const char *log_name; // NULL if a violation ends the process.
    struct span own_code;
    struct span c_library;
    uintptr_t cookie;
    unsigned pkru_offset; // In an XSAVE area.
    int keys[DOMAINS];
    struct holders *holders;
    char *lent_globals;   // Ordinary memory with a byte for each place.
    size_t sandbox_space; // The address space that it reserved, or 0 if there is no sandbox.
};

extern struct sealed sealed;

// Whether some faults are let through, for which the runtime must know each object's site.
static inline bool runs_single_steps(void) {
    return sealed.log_name || sealed.sandbox_space ||
           (sealed.permits && sealed.tables->permit_count && sealed.permits->fact == PERMIT_FIELD);
}

// What a gate saves on the caller's stack.
struct gate_frame {
    uintptr_t arguments[3];
    uintptr_t r15, r14, r13, r12, rbx, rbp;
    uintptr_t return_address;
};

// Marks where a thread left one of its protected stacks, through an inner gate or for a handler.
struct crossing {
    struct crossing *earlier;
    char *top; // That stack's, before.
};

struct position {
    char *tops[DOMAINS]; // Where the next gate starts each stack; NULL until the first gate.
    struct crossing *crossing;
};

enum { VERDICT_NONE, VERDICT_ORDINARY, VERDICT_CONNECTION, VERDICT_EITHER };

struct thread {
    uint8_t level;
    uint8_t verdict; // The heap for the next allocation, if the library's call has named it.
    struct gate_frame *caller;
    struct position position;
    struct heap_cache *caches[DOMAINS]; // Each lies at the top of that domain's stack.
    struct interruption *interruption;  // The newest signal that arrived inside a domain.
    uintptr_t diverted_return;          // What `admitted_return` stands for on the stack.
    uintptr_t
        *site_frame; // With VERDICT_EITHER: the rbp and return address of the allocating call.
    uintptr_t own_diverted; // What `own_admitted_return` stands for on the stack.
    uint32_t held;          // Without keys: the level whose domains it keeps open.
    int delivering;         // The signal that the next fault stands for; see `sandbox/gate.S`.
    uint32_t cached_bytes;  // How much of each size class it may keep for itself.
    bool is_ending;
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
void close_domains(void);
// Abandons the domains, and calls `function` as if the newest outer gate's caller had.
_Noreturn void leave_domains(void *first, long second, void *function);
extern const char gate_copy_start[], gate_copy_end[], outer_return[], outer_gate_end[];

// inner_gate.S
extern const char raised_return[], lowered_return[], admitted_return[];
// Abandon the newest inner gate, and go on unwinding from its caller.
_Noreturn void leave_raised(void *exception, void *resume);
_Noreturn void leave_lowered(void *exception);
// Closes the long-term domain for good, and calls `function` on `stack`.
_Noreturn void call_lowered(void *first, long second, void *function, char *stack);

// Runs with that domain open, through the gate that has the domain's number.
enum service {
    SERVICE_ALLOCATE, // In the connection heap; the object stands for an alignment.
    SERVICE_ADOPT,    // Moves an ordinary object there.
    SERVICE_FREE,
    SERVICE_REALLOCATE,
    SERVICE_SIZE,
    SERVICE_END_THREAD,
    SERVICE_LOCK,
    SERVICE_COPY, // Of the keyed heap, for a child.
    SERVICE_JUMP
};
void *call_service(enum service service, void *object, size_t size, enum domain domain);
void *run_service(enum service service, void *object, size_t size);

// results.c
void *lend_or_wipe(void *result, unsigned lent_bytes, char *first_argument);

// pages.c
size_t pages_allowance(size_t size, unsigned share_of_limit);
char *pages_reserve(size_t size, uintptr_t hint);
bool pages_protect(enum domain domain, void *start, size_t size);
bool pages_protect_as(enum domain domain, void *start, size_t size, int protection);
bool pages_assign(enum domain domain, void *start, size_t size, int protection);
void pages_lock(void *start, size_t size);
void pages_release(void *start, size_t size);
void pages_unmap(void *start, size_t size);

// start.c, and the steps that it takes.
uintptr_t random_word(void);
void images_start(void);
void images_lock_globals(void);
// Connects the own files that `dlopen` has just loaded.
void images_link_modules(void);
// The module of that number: its stock file's path and its name beside the runtime. False past the
// last.
bool images_module(unsigned number, const char **stock_path, const char **name);
// Like `heap_lend`, for bytes among a library's protected globals.
void *images_lend(void *bytes, size_t size);
void allocator_start(void);
void threads_start(void);
void log_start(void);
void system_start(void);
void system_input_start(void);

// self_test.c
#define OLDEST_KERNEL "4.14"
void self_test(void);
bool is_under_tracer(void);

// threads.c
void thread_first_gate(void);
// Any address but those of this thread's long-term stack counts as the other domain's.
enum domain thread_stack_at(const void *address);
enum domain any_stack_at(uintptr_t address); // On the protected stacks of any thread.
// Where the stacks stand while no call into a domain is in progress in the newest signal handler.
struct position thread_resting_position(void);

// thread_pages.c
bool thread_pages_exist(void);
void thread_pages_take(size_t index);
void thread_pages_release(size_t index);
void thread_pages_after_fork(const bool *taken);

// jumps.c
struct jump;
_Noreturn void jump_inside(const struct jump *jump);
// Throws an exception again. If nothing catches it, this does what `throw` would, and returns only
// in a process without C++'s library.
void rethrow(void *exception);
void *find_resume(void);

// admission.c
bool permit_holds(const struct table_permit *permits, size_t count, uint32_t place, uint32_t fact);

// stop.c
enum { EXIT_CANNOT_PROTECT = 126 };
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void stop_starting(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void stop_running(const char *format, ...) __attribute__((format(printf, 1, 2)));

#pragma GCC visibility pop
