// What the gates of `own_gate.S` leave to C.
#include "own.h"
#include "permissions.h"

#include <errno.h>
#include <stdlib.h>
#include <unwind.h>

enum { ARGUMENT_REGISTERS = 6, KIND_MASK = 3 << OWN_KIND_BIT };

static bool passes(bool (*is_wanted)(uintptr_t), uint32_t word, const uintptr_t *arguments) {
    for (unsigned i = 0; i < ARGUMENT_REGISTERS; i++)
        if (word >> (OWN_CHECKED_BIT + i) & 1 && is_wanted(arguments[i]))
            return true;
    return false;
}

static bool is_protected_outside_pools(uintptr_t address) {
    return is_protected(address) && page_kind_at(address) != PAGE_OF_POOL;
}

// A system call on closed memory fails with no fault, so these gates look at the arguments first.
unsigned own_gate_choose(uint32_t word, const uintptr_t *arguments) {
    unsigned kind = (word & KIND_MASK) >> OWN_KIND_BIT;
    if (word & OWN_POOL || !passes(is_protected, word, arguments))
        return word;
    int error = errno;
    bool is_for_pool = !passes(is_protected_outside_pools, word, arguments);
    kind = kind == OWN_PLAIN && own_admission_allows_call(is_for_pool) ? OWN_OPENS : OWN_PLAIN;
    errno = error;
    return (word & ~KIND_MASK) | kind << OWN_KIND_BIT;
}

// The unwinder cannot read the frames beyond a closing gate, so the gate catches every exception.
_Unwind_Reason_Code closing_personality(int version, _Unwind_Action actions,
                                        _Unwind_Exception_Class class,
                                        struct _Unwind_Exception *exception,
                                        struct _Unwind_Context *context) {
    (void)version, (void)class, (void)context;
    if (thread.level != LEVEL_OUTSIDE)
        return _URC_CONTINUE_UNWIND;
    if (actions & _UA_SEARCH_PHASE)
        return _URC_HANDLER_FOUND;
    reopen_and_throw(exception);
}

void throw_again(void *exception) {
    rethrow(exception);
    abort();
}

static __thread struct thread before_vfork __attribute__((tls_model("initial-exec")));

void vfork_prepare(void) {
    if (!thread.position.tops[CONNECTION])
        thread_first_gate();
    before_vfork = thread;
    // The child shares the permissions too, and must not close the stack that the parent is on.
    if (sealed.uses_permissions)
        permissions_pin(thread.held, 1);
}

int vfork_finish(int result) {
    if (result && sealed.uses_permissions) {
        permissions_hold(before_vfork.held);
        permissions_pin(before_vfork.held, -1);
    }
    if (result > 0)
        thread = before_vfork;
    if (result < 0)
        errno = -result;
    return result < 0 ? -1 : result;
}
