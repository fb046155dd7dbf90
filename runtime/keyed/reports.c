// Says what a wrong access or a wrong free did, and to which object.
#include "../faults.h"
#include "../heap.h"
#include "../signals.h"
#include "keyed.h"

#include <errno.h>
#include <stdio.h>
#include <unwind.h>

static bool has_key(struct object object, uintptr_t address) {
    return object.slab && key_of(object_start(object)) == key_of(address);
}

// The object in whose slot the address lies, or else its neighbour with the pointer's key.
static struct object owner_of(uintptr_t address) {
    struct object here = object_at(address);
    if (has_key(here, address))
        return here;
    // With no slot there, it lies in the room between two.
    size_t reach = here.slab ? here.slab->slot_size : 8 * (size_t)UNIT;
    uintptr_t first = here.slab ? offset_of(object_start(here)) : offset_of(address);
    for (size_t away = GRANULE; away <= (here.slab ? GRANULE : reach); away += GRANULE) {
        struct object before = object_at(first - away);
        struct object after = object_at(first + (here.slab ? reach : away));
        if (has_key(before, address))
            return before;
        if (has_key(after, address))
            return after;
    }
    return here;
}

static const char *kind_of(const struct heap_violation *violation, struct object object) {
    uintptr_t address = violation->address;
    if (!violation->size)
        return object.slab && offset_of(object_start(object)) == offset_of(address) &&
                       key_of(object_start(object))
                   ? "double free"
                   : "invalid free";
    if (!has_key(object, address))
        return "stray access";
    if (!object_is_live(object))
        return "use after free";
    return address < object_start(object) ? "underflow" : "overflow";
}

static _Unwind_Reason_Code find_caller(struct _Unwind_Context *context, void *result) {
    uintptr_t address = _Unwind_GetIP(context);
    *(uintptr_t *)result = address;
    return is_within(sealed.own_code.start, sealed.own_code.size, address) ? _URC_NO_REASON
                                                                           : _URC_END_OF_STACK;
}

void report_violation(const struct heap_violation *violation) {
    int error = errno;
    uintptr_t address = violation->address, instruction = violation->instruction;
    if (!instruction)
        _Unwind_Backtrace(find_caller, &instruction);
    char at[CODE_NAME_SIZE] = "unknown code", whose[96] = "no object is there", text[512];
    if (sealed.tables)
        name_code(instruction, at);
    struct object object = {0};
    if (is_keyed(address))
        object = violation->size ? owner_of(address) : object_at(address);
    if (object.slab && key_of(object_start(object)))
        snprintf(whose, sizeof whose, "the object at %#lx has %zu bytes", object_start(object),
                 object_size(object));
    char extent[40] = "";
    if (violation->size > 1)
        snprintf(extent, sizeof extent, " up to %#lx", address + violation->size - 1);
    snprintf(text, sizeof text, "%s: the instruction at %s %s %#lx%s; %s",
             kind_of(violation, object), at,
             !violation->size   ? "freed"
             : violation->wrote ? "wrote to"
                                : "read",
             address, extent, whose);
    if (!sealed.log_name)
        stop_running("heap violation: %s", text);
    struct fault fault = {
        .domain = DOMAINS, .wrote = violation->wrote, .calls = {instruction}, .call_count = 1};
    violation_log_heap(&fault, kind_of(violation, object), text);
    errno = error;
}

// Nothing is mapped round a large object, or in its place once it is freed, so code without checks
// faults there.
static void report_fault(struct signal_frame *frame, uintptr_t instruction) {
    uintptr_t address = (uintptr_t)frame->info.si_addr;
    if (frame->info.si_code == SEGV_MAPERR && is_keyed(address) && keyed.is_used[key_of(address)])
        report_violation(
            &(struct heap_violation){address, 1, faults_was_write(frame), instruction});
}

bool heap_mend(struct signal_frame *frame) {
    greg_t *registers = context_of(frame)->uc_mcontext.gregs;
    if (registers[REG_RIP] == (greg_t)keyed_log_trap) {
        report_violation((const struct heap_violation *)registers[REG_RDI]);
        registers[REG_RIP]++;
        return true;
    }
    if (forks_mend((uintptr_t)frame->info.si_addr))
        return true;
    report_fault(frame, registers[REG_RIP]);
    return false;
}
