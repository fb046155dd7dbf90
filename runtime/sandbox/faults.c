// What becomes of a fault in the sandbox, and of a signal that arrives in the middle of a crossing.
#include "../faults.h"
#include "arenas.h"

#include <stdio.h>

// String functions read aligned vectors, up to this far from their string.
enum { VECTOR_MARGIN = 128, MOST_STEPPED = 4 };

// The pages that are open for one instruction.
static __thread struct {
    unsigned count;
    uintptr_t pages[MOST_STEPPED];
} stepped;

static bool is_on_gate_stack(uintptr_t address) {
    return side.cell && is_within((char *)side.cell - GATE_STACK, GATE_STACK + 1, address);
}

static void defer(struct signal_frame *frame, int number) {
    unsigned long *mask = &context_of(frame)->uc_sigmask.__val[0];
    side.cell->deferred_info = frame->info;
    side.cell->deferred_mask = *mask;
    side.deferred = number;
    *mask = ~(1UL << (SIGSEGV - 1));
}

// `signal_entry` has taken the deferred signal's number already.
static void deliver(struct signal_frame *frame) {
    frame->info = side.cell->deferred_info;
    context_of(frame)->uc_sigmask.__val[0] = side.cell->deferred_mask;
    context_of(frame)->uc_mcontext.gregs[REG_RIP]++;
    side.deferred = 0;
    thread.delivering = 0;
}

static bool is_closed_to_library(const siginfo_t *info) {
    uintptr_t address = (uintptr_t)info->si_addr;
    if (sandbox.key)
        return info->si_code == SEGV_PKUERR && (int)info->si_pkey == sandbox.key;
    return info->si_code == SEGV_ACCERR && side.is_inside && side.cell->is_shut &&
           (slab_at(address) || bytes_hold(side.stack, address));
}

void sandbox_end_step(void) {
    for (; stepped.count; stepped.count--) {
        uintptr_t page = stepped.pages[stepped.count - 1];
        if (!pages_close(page, PAGE, sandbox.key ? sandbox.stack_protection : 0))
            stop_running("cannot close the stack to the sandbox; raise vm.max_map_count");
    }
}

// On a page that stays closed, a loan is reached by single steps. What lies beside it is hidden.
static bool step_on_loan(struct signal_frame *frame, const struct fault *fault) {
    bool is_search = !fault->wrote &&
                     is_within(sealed.c_library.start, sealed.c_library.size, fault->calls[0]) &&
                     fault->address % 16 == 0;
    if (stepped.count == MOST_STEPPED ||
        !loans_hold(side.cell, fault->address, is_search ? VECTOR_MARGIN : 0))
        return false;
    stepped.pages[stepped.count++] = page_of(fault->address);
    pages_open(page_of(fault->address), PAGE, sandbox.stack_protection);
    faults_begin_step(frame);
    return true;
}

// Lends what was touched, and adds the calls that made it to the fault's. Returns its kind.
static const char *allow(struct signal_frame *frame, struct fault *fault) {
    struct arena *arena = arena_at(fault->address);
    if (arena && arena->site) {
        uintptr_t chain[MOST_CALLS];
        unsigned count = 0;
        for (const struct frame *call = arena->site; call && count < MOST_CALLS - 1;
             call = call->inner)
            if (call->origin == OF_PROGRAM)
                chain[count++] = call->address;
        while (count)
            fault->calls[fault->call_count++] = chain[--count];
        arena_open(arena);
        return "heap";
    }
    reveal_program(side.cell);
    uintptr_t function = loans_add_frame(side.cell, fault->address);
    if (function) {
        fault->calls[fault->call_count++] = function;
        hide_program(side.cell);
        return "stack";
    }
    if (sandbox.key)
        *faults_saved_pkru(frame) &= ~sealed.program_bits;
    return "other";
}

static void judge(struct signal_frame *frame) {
    const greg_t *registers = context_of(frame)->uc_mcontext.gregs;
    struct fault fault = {.domain = DOMAINS,
                          .address = (uintptr_t)frame->info.si_addr,
                          .wrote = faults_was_write(frame),
                          .calls = {registers[REG_RIP]},
                          .call_count = 1};
    // A handler that was installed by a raw system call starts with the key closed.
    if (!side.is_inside) {
        *faults_saved_pkru(frame) &= ~sealed.program_bits;
        return;
    }
    const struct arena *arena = arena_at(fault.address);
    // Another thread has just opened it.
    if ((arena && arena->is_open) || step_on_loan(frame, &fault))
        return;
    char at[CODE_NAME_SIZE], text[2 * CODE_NAME_SIZE];
    name_code(fault.calls[0], at);
    snprintf(text, sizeof text, "the sandboxed instruction at %s %s %#lx in the program's %s", at,
             fault.wrote ? "wrote to" : "read", fault.address,
             arena                                   ? "heap"
             : bytes_hold(side.stack, fault.address) ? "stack"
                                                     : "memory");
    if (!sealed.log_name)
        stop_running("violation: %s", text);
    const char *memory = allow(frame, &fault);
    violation_log_loan(&fault, memory, text);
}

bool sandbox_mend(struct signal_frame *frame, int number) {
    greg_t *registers = context_of(frame)->uc_mcontext.gregs;
    if (thread.delivering && registers[REG_RIP] == (greg_t)deferral_ends) {
        deliver(frame);
        return false;
    }
    bool is_fault = (number == SIGSEGV || number == SIGBUS) && frame->info.si_code > 0;
    if (is_fault && registers[REG_RIP] == (greg_t)load_may_fault) {
        registers[REG_RIP] = (greg_t)load_failed;
        return true;
    }
    if (number == SIGSEGV && is_closed_to_library(&frame->info)) {
        judge(frame);
        return true;
    }
    if (number == SIGSEGV || is_fault || !is_on_gate_stack(registers[REG_RSP]))
        return false;
    defer(frame, number);
    return true;
}
