// Works out what a call into the sandbox is lent: the variables that the plan names in each frame,
// and whatever the program hands over where the library followed a pointer in the trace.
#include "arenas.h"

static void add_loan(struct cell *cell, struct call_across *call, struct bytes bytes) {
    if (bytes.start >= bytes.end || bytes.start < side.stack.start || bytes.start >= side.stack.end)
        return;
    bytes.end = bytes.end < side.stack.end ? bytes.end : side.stack.end;
    if (call->loan_count < MOST_LOANS) {
        cell->loans[call->loan_count++] = bytes;
        return;
    }
    struct bytes *last = &cell->loans[MOST_LOANS - 1];
    last->start = bytes.start < last->start ? bytes.start : last->start;
    last->end = bytes.end > last->end ? bytes.end : last->end;
}

static void lend_variables(struct cell *cell, struct call_across *call) {
    struct walk walk;
    walk_start(&walk, &call->passage->rbp);
    for (;;) {
        const struct frame *frame = walk_frame(&walk);
        uintptr_t bottom = walk.rsp;
        bool goes_on = walk_step(&walk, frame);
        // With no rule for the frame, nothing tells its variables from those above.
        if (!goes_on && frame->variable_count)
            add_loan(cell, call, (struct bytes){bottom, side.stack.end});
        if (!goes_on)
            return;
        for (unsigned i = 0; i < frame->variable_count; i++) {
            uintptr_t start = walk.rsp + frame->variables[i].low;
            add_loan(cell, call,
                     (struct bytes){start > bottom ? start : bottom,
                                    walk.rsp + frame->variables[i].high});
        }
    }
}

struct owner {
    struct bytes bytes; // Up to its return address.
    uintptr_t code;
    bool has_run;
};

// The frame that holds an address, among those above the calls into the sandbox.
static struct owner owner_of(const struct cell *cell, const struct call_across *newest,
                             uintptr_t address) {
    for (long index = newest - cell->calls; index >= 0; index -= 2) {
        struct walk walk;
        walk_start(&walk, &cell->calls[index].passage->rbp);
        for (;;) {
            const struct frame *frame = walk_frame(&walk);
            uintptr_t bottom = walk.rsp;
            if (!walk_step(&walk, frame))
                break;
            struct bytes bytes = {bottom, walk.rsp - sizeof(void *)};
            if (bytes_hold(bytes, address) && bytes_hold(side.stack, bottom))
                return (struct owner){bytes, frame->address, frame->has_run};
        }
    }
    return (struct owner){0};
}

// The end of the run of loans that holds an address or ends at it, or 0.
static uintptr_t lent_until(const struct cell *cell, unsigned count, uintptr_t address) {
    uintptr_t end = 0;
    for (unsigned i = 0; i < count; i++) {
        const struct bytes *loan = &cell->loans[i];
        uintptr_t reached = end ? end : address;
        if (loan->start <= reached && loan->end >= reached && loan->end > end) {
            end = loan->end;
            i = -1U;
        }
    }
    return end;
}

// The library would find zeros there. So the page stays closed, and each access to it is judged.
static void suspect(struct call_across *call, uintptr_t address) {
    for (unsigned i = 0; i < call->suspect_count; i++)
        if (call->suspects[i] == page_of(address))
            return;
    if (call->suspect_count < MOST_SUSPECTS)
        call->suspects[call->suspect_count++] = page_of(address);
}

// `next` follows the pointer, and so may be its length.
static void hand_over(struct cell *cell, struct call_across *call, uintptr_t pointer,
                      uint32_t next) {
    if (!bytes_hold(side.stack, pointer)) {
        arenas_hand_over(pointer);
        return;
    }
    uintptr_t end = lent_until(cell, call->loan_count, pointer);
    if (end > pointer || (end && !next)) {
        if (next > end - pointer && next < side.stack.end - pointer)
            suspect(call, end);
        return;
    }
    struct owner owner = owner_of(cell, call, pointer);
    if (owner.code && !owner.has_run)
        add_loan(cell, call, (struct bytes){pointer, owner.bytes.end});
    else
        suspect(call, pointer);
}

static uintptr_t argument(const struct passage *passage, unsigned index) {
    return index < REGISTER_ARGUMENTS
               ? passage->registers.arguments[index]
               : load_or_zero((uintptr_t)(passage + 1) + 8UL * (index - REGISTER_ARGUMENTS));
}

static void follow_argument(struct cell *cell, struct call_across *call, const struct entry *entry,
                            unsigned index) {
    uintptr_t pointer = argument(call->passage, index);
    if (pointer < PAGE)
        return;
    if (entry->followed >> index & 1)
        hand_over(cell, call, pointer,
                  entry->next_is_taken >> index & 1 ? argument(call->passage, index + 1) : 0);
    for (uint32_t fields = entry->fields[index]; fields; fields &= fields - 1) {
        uintptr_t field = pointer + 8UL * __builtin_ctz(fields);
        hand_over(cell, call, load_or_zero(field), load_or_zero(field + 8));
    }
}

void loans_find(struct cell *cell, struct call_across *call, const struct entry *entry) {
    if (sandbox.tables->variable_count && side.stack.end)
        lend_variables(cell, call);
    for (unsigned i = 0; entry && i < ARGUMENTS; i++)
        if (entry->followed >> i & 1 || entry->fields[i])
            follow_argument(cell, call, entry, i);
    for (unsigned i = 0; entry && call->loan_count && i < ARGUMENTS; i++) {
        uintptr_t pointer = entry->unknown >> i & 1 ? argument(call->passage, i) : 0;
        if (bytes_hold(side.stack, pointer) &&
            lent_until(cell, call->loan_count, pointer) <= pointer)
            suspect(call, pointer);
    }
}

uintptr_t loans_add_frame(struct cell *cell, uintptr_t address) {
    struct call_across *call = &cell->calls[cell->depth - 1];
    struct owner owner = owner_of(cell, call, address);
    add_loan(cell, call, owner.bytes);
    return owner.code;
}

bool loans_hold(const struct cell *cell, uintptr_t address, size_t margin) {
    for (unsigned i = 0; i < cell->calls[cell->depth - 1].loan_count; i++) {
        struct bytes loan = cell->loans[i];
        if (bytes_hold((struct bytes){loan.start - margin, loan.end + margin}, address) &&
            bytes_hold((struct bytes){page_of(loan.start), page_of(loan.end + PAGE - 1)}, address))
            return true;
    }
    return false;
}
