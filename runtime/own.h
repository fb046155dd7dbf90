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
// The allocating call's place if a rule protects what it makes, and otherwise 0. `frame` is the
// frame pointer of the function that it called.
uint32_t own_site(uintptr_t *frame);
void remember_protected(const void *start, size_t size);
bool is_protected(uintptr_t address);

// own_admission.c
enum admission { REFUSED, FOR_ONE_STEP, UNTIL_RETURN };
enum admission own_admission_grant(uintptr_t instruction);
bool own_admission_allows_call(void);
void own_admission_abandon(void);

// pools.c
void *pool_replace(void *piece, uint32_t word, const uintptr_t *arguments, uintptr_t *frame);
void pools_forget(void *block);
void pools_start(void);
extern size_t pools_piece_count;

// environment.c
void environment_start(void);

#pragma GCC visibility pop
