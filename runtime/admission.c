// Lets a path that no trace saw reach long-term secrets, where a rule of `docs/domains.md` says so.
//
// The key stays open until the call into the library that holds the secrets returns. Only the key:
// the thread keeps its level and its stack, and the next gate that it passes closes the key again.
#include "faults.h"
#include "places.h"

#include <stdlib.h>
#include <unwind.h>

static bool holds_keys(uintptr_t address) {
    unsigned image = library_at(address);
    return image && !sealed.images[image].is_protocol;
}

static bool is_gate_return(uintptr_t address) {
    return address == (uintptr_t)lowered_return ||
           is_within(harden_gate, outer_gate_end - (const char *)harden_gate, address);
}

// These work for whoever called them.
static bool is_helper(uintptr_t address) {
    return is_within(sealed.c_library.start, sealed.c_library.size, address) ||
           (IS_MASKED && is_within(sealed.own_code.start, sealed.own_code.size, address) &&
            !is_gate_return(address) && address != (uintptr_t)admitted_return);
}

static int compare_permits(const void *key, const void *element) {
    const struct table_permit *wanted = key;
    const struct table_permit *one = element;
    if (wanted->fact != one->fact)
        return wanted->fact < one->fact ? -1 : 1;
    return wanted->start < one->start ? -1 : wanted->start >= one->end;
}

bool permit_holds(const struct table_permit *permits, size_t count, uint32_t place, uint32_t fact) {
    struct table_permit wanted = {.start = place, .fact = fact};
    return bsearch(&wanted, permits, count, sizeof wanted, compare_permits);
}

static bool is_known(uintptr_t instruction, uint32_t fact) {
    return permit_holds(sealed.permits, sealed.tables->permit_count, place_of(instruction), fact);
}

// The frames from the faulting instruction up to the call into the library.
struct entry {
    uintptr_t fault;
    bool reached_fault;
    uintptr_t innermost; // Addresses within the instructions.
    uintptr_t outermost;
    uintptr_t caller;
    uintptr_t *slot; // Of the outermost frame's return address.
    bool left_library;
    bool is_diverted; // Some frame further out ends an earlier admission.
};

static _Unwind_Reason_Code visit(struct _Unwind_Context *context, void *argument) {
    struct entry *entry = argument;
    int interrupted;
    uintptr_t address = _Unwind_GetIPInfo(context, &interrupted);
    entry->reached_fault |= interrupted && address == entry->fault;
    if (!entry->reached_fault)
        return _URC_NO_REASON;
    if (entry->outermost && !entry->slot) {
        entry->slot = (uintptr_t *)_Unwind_GetCFA(context) - 1;
        entry->caller = address;
    }
    if (!entry->left_library && holds_keys(address)) {
        entry->outermost = address - !interrupted;
        entry->innermost = entry->innermost ? entry->innermost : entry->outermost;
        entry->slot = NULL;
    } else if (!is_helper(address)) {
        entry->left_library = true;
    }
    entry->is_diverted = address == (uintptr_t)admitted_return;
    return entry->is_diverted || is_gate_return(address) ? _URC_END_OF_STACK : _URC_NO_REASON;
}

static bool a_rule_allows(const struct fault *fault, const struct entry *entry) {
    // A lowering gate led here, so this is part of an operation on a key.
    if (is_on_protected_stack(fault->address))
        return thread_stack_at((void *)fault->address) == LONG_TERM &&
               thread_stack_at(thread.position.crossing) == LONG_TERM;
    if (fault->site && is_known(entry->innermost, fault->site))
        return true;
    bool is_unseen = is_known(entry->innermost, PERMIT_UNSEEN);
    bool is_key_operation = is_known(entry->outermost, PERMIT_KEY_OPERATION);
    uintptr_t caller = entry->caller;
    unsigned image =
        library_at(caller == (uintptr_t)admitted_return ? thread.diverted_return : caller);
    return image && sealed.images[image].is_protocol ? is_unseen && is_key_operation
                                                     : is_unseen || is_key_operation;
}

bool admission_grant(const struct fault *fault) {
    struct entry entry = {.fault = fault->calls[0]};
    _Unwind_Backtrace(visit, &entry);
    if (!entry.slot || *entry.slot != entry.caller || !a_rule_allows(fault, &entry))
        return false;
    if (!entry.is_diverted && !is_gate_return(entry.caller)) {
        thread.diverted_return = entry.caller;
        *entry.slot = (uintptr_t)admitted_return;
    }
    return true;
}
