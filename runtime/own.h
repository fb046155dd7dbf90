// Protection of the secrets that a program's own code handles. They belong to the connection
// domain.
#pragma once

#include "mask/mask.h"

#pragma GCC visibility push(hidden)

// The runtime's number for the own file that holds an address, or 0.
static inline unsigned own_file_at(uintptr_t address) {
    unsigned first = sealed.tables->image_count;
    for (unsigned i = 0; i < sealed.own->file_count; i++)
        if (address - sealed.biases[first + i] < sealed.own_sizes[i])
            return first + i;
    return 0;
}

static inline const struct own_file *own_file(unsigned image) {
    return (const struct own_file *)(sealed.own + 1) + (image - sealed.tables->image_count);
}

static inline uint32_t own_place_of(uintptr_t address) {
    address = origin_of(address);
    unsigned image = own_file_at(address);
    return image ? own_file(image)->first_place + (address - sealed.biases[image]) : 0;
}

static inline bool own_permit_holds(uint32_t place, uint32_t fact) {
    return permit_holds(sealed.own_permits, sealed.own->permit_count, place, fact);
}

// own_gate.S
void own_gate(void);
extern const char own_return[], own_admitted_return[];
// Abandons the newest closing gate, and throws the exception again from its caller.
_Noreturn void reopen_and_throw(void *exception);

// own_calls.c, for `own_gate.S`.
unsigned own_gate_choose(uint32_t word, const uintptr_t *arguments);
_Noreturn void throw_again(void *exception);
void vfork_prepare(void);
int vfork_finish(int result);

// own_memory.c
struct own_rule {
    uint32_t site; // The allocating call's place if a rule protects what it makes, and otherwise 0.
    bool feeds_pool;
};
// `frame` is the frame pointer of the function that the program called.
struct own_rule own_rule_for(uintptr_t *frame);
void remember_protected(const void *start, size_t size);
bool is_protected(uintptr_t address);

// page_kinds.c. A page keeps its kind when it is freed, until own code maps it again.
enum page_kind { PAGE_OTHER, PAGE_OF_MAPPING, PAGE_OF_POOL };
void page_kinds_set(const void *start, size_t size, enum page_kind kind);
enum page_kind page_kind_at(uintptr_t address);

// own_admission.c
enum admission { REFUSED, FOR_ONE_STEP, UNTIL_RETURN };
enum admission own_admission_grant(uintptr_t instruction, uintptr_t address);
bool own_admission_allows_call(bool is_for_pool);
void own_admission_abandon(void);

// pools.c
void *pool_replace(void *piece, uint32_t word, const uintptr_t *arguments, uintptr_t *frame);
void pools_forget(void *block);
void pools_start(void);
extern size_t pools_piece_count;

// environment.c
void environment_start(void);

#pragma GCC visibility pop
