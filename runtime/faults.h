// An access that a key forbade: what it was, and what becomes of it.
#pragma once

#include "runtime.h"

enum { MOST_CALLS = 32 };

struct signal_frame;

struct fault {
    enum domain domain;
    uintptr_t address;
    bool wrote;
    // The faulting instruction and then return addresses, leaving out the runtime's own.
    uintptr_t calls[MOST_CALLS];
    unsigned call_count;
    // For an address in a heap, the place that allocated the object, or 0 if that is unknown.
    uint32_t site;
    size_t offset;
    size_t object_size;
};

// faults.c
uint32_t *faults_saved_pkru(struct signal_frame *frame); // As it will be once the handler returns.
bool faults_was_write(struct signal_frame *frame);
// Makes the interrupted instruction a single step, with other signals held back.
void faults_begin_step(struct signal_frame *frame);

#ifdef MASKED
// For an access that is made for the interrupted code, at a real address. It returns only
// if the domains' rules allow the access.
void faults_judge(struct signal_frame *frame, uintptr_t address, bool writes);
// Makes the interrupted instruction a single step, with the domain of that address open.
void faults_step(struct signal_frame *frame, uintptr_t address);
#endif

// admission.c. Returns whether a rule lets the long-term key be opened; its closing is arranged.
bool admission_grant(const struct fault *fault);

// fields.c. Whether the instruction can touch only public bytes of the object.
bool is_public_field(const struct fault *fault);

// violations.c
enum { CODE_NAME_SIZE = 288 };
void name_code(uintptr_t address, char name[CODE_NAME_SIZE]);
void violation_find_calls(struct fault *fault);
_Noreturn void violation_stop(const struct fault *fault);
void violation_log(const struct fault *fault, bool admitted);
// For the keyed heap. No later build allows these.
void violation_log_heap(const struct fault *fault, const char *kind, const char *description);
// For the sandbox. After the instruction come the calls that made the memory, or its function.
void violation_log_loan(const struct fault *fault, const char *memory, const char *description);
#ifdef MASKED
_Noreturn void violation_stop_masked(uintptr_t instruction, const char *obstacle);
#endif
