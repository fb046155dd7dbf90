// Keeps untrusted libraries away from the program's memory. `docs/sandbox.md` has the rules.
//
// Key 0 must stay open for a library's own code and data. So it is the program's heap and stacks
// that get a key, which is open everywhere but *inside* the sandbox.
#pragma once

#define DEFINES_SANDBOX
#include "hooks.h"
#include "offsets.h"
#include "tables.h"

#pragma GCC visibility push(hidden)

enum { MOST_CODE = 128 };

// Sealed, like `sealed`.
struct __attribute__((aligned(PAGE))) sandbox {
    // The first that holds an address says which side it runs on. One of no size ends the list.
    struct stretch {
        uintptr_t start;
        uintptr_t end;
        uintptr_t is_inside;
    } code[MOST_CODE];
    const struct sandbox_tables *tables; // NULL until start-up.
    const struct fact *facts;
    const struct variable *variables;
    const struct entry *entries;
    int key; // 0 where page permissions stand in for it.
    int stack_protection;
};

extern struct sandbox sandbox;

struct bytes {
    uintptr_t start;
    uintptr_t end;
};

static inline bool bytes_hold(struct bytes bytes, uintptr_t address) {
    return address >= bytes.start && address < bytes.end;
}

static inline uintptr_t page_of(uintptr_t address) {
    return address & -(uintptr_t)PAGE;
}

// Unlike `memcpy`, this leaves the vector registers as they are.
static inline void move_bytes(void *to, const void *from, size_t size) {
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(size) : : "memory");
}

// What a function is called with.
struct registers {
    char vectors[8][16];
    uintptr_t arguments[REGISTER_ARGUMENTS];
    uintptr_t rax;
    uintptr_t reason;
    uintptr_t function;
    uintptr_t unused;
};

// What the gate saves on the stack that it leaves.
struct passage {
    char suspension[PASSAGE_REGISTERS]; // For a caller that is inside a domain.
    struct registers registers;
    uintptr_t r15, r14, r13, r12, rbx, rbp;
    uintptr_t return_address;
};

enum { MOST_SUSPECTS = 6, MOST_LOANS = 256, MOST_CALLS_ACROSS = 1 << 14 };

// A call from one side to the other that has not returned. They alternate, the program's first.
struct call_across {
    struct passage *passage;
    uintptr_t top; // Where a call back to that side starts.
    struct gate_frame *domain_caller;
    uint8_t domain_level;
    uint8_t suspect_count;
    uint16_t loan_count;               // Those of the calls before it included.
    uintptr_t suspects[MOST_SUSPECTS]; // Pages with loans that stay closed all the same.
};

struct byte_list {
    unsigned count;
    struct bytes items[2 * MOST_LOANS + MOST_SUSPECTS];
};

// What a thread needs to cross. It has the program's key, and so has the gate's stack below it.
struct cell {
    unsigned depth;
    bool is_shut; // Page permissions are closing the program's memory.
    struct bytes own_stack;
    struct bytes loans[MOST_LOANS];
    struct byte_list open;   // Pages of the program's stack.
    struct byte_list hidden; // What lies beside the loans there, and is in `saved` for now.
    siginfo_t deferred_info;
    unsigned long deferred_mask;
    struct call_across calls[MOST_CALLS_ACROSS];
    char saved[2 * MOST_LOANS * PAGE];
};

enum { GATE_STACK = 128 << 10 };

struct side {
    bool is_inside;
    int deferred; // A signal that arrived on the gate's stack.
    struct cell *cell;
    struct bytes stack;     // The closed part of the program's stack.
    uintptr_t last_doubted; // The newest object of a doubtful site.
};

extern __thread struct side side __attribute__((tls_model("initial-exec")));

// gate.S
void sandbox_gate(void);
void sandbox_branch(void);
void *sandbox_cross(uintptr_t first, uintptr_t second, uintptr_t third, uintptr_t fourth,
                    void *function, int reason);
#define ACROSS(function, argument)                                                                 \
    sandbox_cross((uintptr_t)(argument), 0, 0, 0, (void *)(function), CROSS_SERVICE)
_Noreturn void sandbox_return_exception(void *exception, unsigned index);
uintptr_t load_or_zero(uintptr_t address);
extern const char load_may_fault[], load_failed[], deferral_ends[];

// start.c
bool is_inside_code(uintptr_t address);

// threads.c
void sandbox_threads_start(void);
struct cell *cell_make(void);

// shutters.c
void shutters_start(void);
void key_open(void);
bool pages_close(uintptr_t start, size_t size, int protection);
void pages_open(uintptr_t start, size_t size, int protection);
// Makes these the open pages of the thread's stack, and closes the rest of the program's memory.
void shutters_close(struct cell *cell, const struct byte_list *open);
void shutters_open(struct cell *cell);

// loans.c
// Notes what the program lends for a call. `entry` is NULL for a function that no stub names.
void loans_find(struct cell *cell, struct call_across *call, const struct entry *entry);
// Lends the whole frame that holds an address. Returns where its function is, or 0.
uintptr_t loans_add_frame(struct cell *cell, uintptr_t address);
// The margin reaches no further than a loan's own pages.
bool loans_hold(const struct cell *cell, uintptr_t address, size_t margin);

// hiding.c. These go with each way in and out.
void hide_program(struct cell *cell);
void reveal_program(struct cell *cell);

#pragma GCC visibility pop
