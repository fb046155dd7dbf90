// Lets own code that no trace saw reach a secret, by the rule in `docs/programs.md`: the pointer
// was loaded from memory, not computed, and the path to the access is new or the memory is a
// pool's.
#include "own.h"

#include <stdlib.h>
#include <unwind.h>

// How far above the call that loaded the pointer a new path may have begun.
enum { FURTHER_CALLS = 4 };

struct walk {
    uintptr_t fault; // Or 0, to start at the first own frame.
    bool started;
    bool left_libc; // Something else ran below the innermost own frame.
    bool is_for_pool;
    bool is_loaded;
    bool is_expected;
    bool is_open_already;
    unsigned own_frames;
    unsigned further;
    bool ends_with_next;
    uintptr_t *slot; // Of the return address at which an admission can end.
};

static void note_slot(struct walk *walk, struct _Unwind_Context *context, uintptr_t address) {
    uintptr_t *slot = (uintptr_t *)_Unwind_GetCFA(context) - 1;
    walk->slot = *slot == address ? slot : NULL;
}

static _Unwind_Reason_Code visit(struct _Unwind_Context *context, void *argument) {
    struct walk *walk = argument;
    int interrupted;
    uintptr_t address = _Unwind_GetIPInfo(context, &interrupted);
    walk->started |= interrupted && address == walk->fault;
    if (!walk->started)
        return _URC_NO_REASON;
    if (address == (uintptr_t)own_admitted_return) {
        walk->is_open_already = true;
        return _URC_END_OF_STACK;
    }
    if (walk->ends_with_next)
        note_slot(walk, context, address);
    walk->ends_with_next = false;
    uint32_t place = own_place_of(address - !interrupted);
    if (!place) {
        walk->left_libc |=
            !walk->own_frames && !is_within(sealed.c_library.start, sealed.c_library.size, address);
        return _URC_NO_REASON;
    }
    if (!walk->own_frames++) {
        if (!interrupted && !walk->left_libc)
            note_slot(walk, context, address);
        walk->ends_with_next = interrupted && own_permit_holds(place, OWN_PERMIT_BRIEF);
        walk->is_expected = walk->is_for_pool && own_permit_holds(place, OWN_PERMIT_USES_POOL);
    }
    walk->is_expected |= own_permit_holds(place, OWN_PERMIT_UNSEEN);
    if (walk->is_loaded)
        return ++walk->further < FURTHER_CALLS ? _URC_NO_REASON : _URC_END_OF_STACK;
    walk->is_loaded = own_permit_holds(place, OWN_PERMIT_LOADS);
    return walk->is_loaded || own_permit_holds(place, OWN_PERMIT_PASSES) ? _URC_NO_REASON
                                                                         : _URC_END_OF_STACK;
}

enum admission own_admission_grant(uintptr_t instruction, uintptr_t address) {
    struct walk walk = {.fault = instruction, .is_for_pool = page_kind_at(address) == PAGE_OF_POOL};
    _Unwind_Backtrace(visit, &walk);
    if (walk.is_open_already)
        return UNTIL_RETURN;
    if (!walk.is_loaded || !walk.is_expected)
        return REFUSED;
    if (!walk.slot || thread.own_diverted)
        return FOR_ONE_STEP;
    thread.own_diverted = *walk.slot;
    *walk.slot = (uintptr_t)own_admitted_return;
    return UNTIL_RETURN;
}

bool own_admission_allows_call(bool is_for_pool) {
    struct walk walk = {.started = true, .left_libc = true, .is_for_pool = is_for_pool};
    _Unwind_Backtrace(visit, &walk);
    return walk.is_open_already || (walk.is_loaded && walk.is_expected) || sealed.log_name;
}

void own_admission_abandon(void) {
    thread.own_diverted = 0;
    if (thread.level == LEVEL_OUTSIDE)
        close_domains();
}
