// Keeps track of a thread's calls into the sandbox and back out of it. `gate.S` does the moving.
#include "../permissions.h"
#include "../system.h"
#include "arenas.h"
#include "walk.h"

#include <unwind.h>

__thread struct side side;

#define AT(type, field, offset)                                                                    \
    _Static_assert(offsetof(struct type, field) == (offset), "offsets.h")
AT(side, is_inside, SIDE_IS_INSIDE);
AT(side, deferred, SIDE_DEFERRED);
AT(passage, registers, PASSAGE_REGISTERS);
AT(passage, registers.reason, PASSAGE_REASON);
AT(passage, r15, PASSAGE_REGISTERS + REGISTERS_SIZE);
AT(registers, arguments, REGISTERS_GENERAL);
AT(sandbox, code[1], SANDBOX_CODE + CODE_SIZE);
_Static_assert(sizeof(struct suspension) + 16 <= PASSAGE_REGISTERS, "offsets.h");

// Returns the top of the gate's stack.
struct cell *sandbox_prepare(void) {
    if (side.is_inside)
        key_open();
    return side.cell ? side.cell : cell_make();
}

static struct suspension *suspension_of(struct passage *passage) {
    return (struct suspension *)(((uintptr_t)passage->suspension + 15) & -16UL);
}

// To the domains, the sandbox is like a signal's handler.
static void leave_domains_for(struct call_across *call) {
    call->domain_level = thread.level;
    call->domain_caller = signal_suspend(suspension_of(call->passage));
    call->top = (uintptr_t)call->domain_caller;
    close_domains();
}

static void return_to_domains(const struct call_across *call) {
    thread.caller = call->domain_caller;
    thread.level = call->domain_level;
    if (sealed.uses_permissions)
        permissions_hold(thread.level);
    else
        change_other_keys(UINT32_MAX, 0);
    signal_resume(suspension_of(call->passage));
}

static void change_side(struct cell *cell) {
    side.is_inside = !side.is_inside;
    if (side.is_inside)
        hide_program(cell);
}

// Whatever is copied beyond the arguments is the program's, and lies open to the library.
static size_t stack_arguments(const struct passage *passage, const struct table_gate *gate,
                              const struct entry *entry) {
    size_t own = gate->lent_bytes;
    if (!entry->leaves_it_to_caller)
        return own;
    struct walk walk;
    walk_start(&walk, &passage->rbp);
    const struct frame *caller = walk_frame(&walk);
    if (caller->knows_arguments)
        return own < MANY_ARGUMENT_BYTES && own > caller->argument_bytes ? own
                                                                         : caller->argument_bytes;
    uintptr_t start = walk.rsp;
    size_t room = (walk_step(&walk, caller) ? walk.rsp : page_of(start) + PAGE) - start;
    return own < room ? own : room;
}

// Gives up the calls that a jump to `target` skips. `is_inside` is the target's side.
static void abandon(struct cell *cell, uintptr_t target, bool is_inside) {
    struct bytes stack = is_inside ? cell->own_stack : side.stack;
    for (unsigned depth = cell->depth; depth >= 2U + is_inside; depth -= 2) {
        const struct call_across *call = &cell->calls[depth - 2];
        uintptr_t left_at = (uintptr_t)call->passage;
        if (left_at > target && (bytes_hold(stack, left_at) || !bytes_hold(stack, target)))
            return;
        if (call->domain_level)
            thread.caller = call->domain_caller;
        if (call->domain_level && !is_on_protected_stack(target))
            thread.position = thread_resting_position();
        cell->depth = depth - 2;
    }
}

struct departure {
    struct registers *registers; // On the other side's stack.
    uintptr_t index;
};

struct departure sandbox_depart(struct passage *passage) {
    struct cell *cell = side.cell;
    unsigned index = cell->depth;
    if (index == MOST_CALLS_ACROSS)
        stop_running("calls into the sandbox and back are nested more than %d deep", index);
    struct call_across *call = &cell->calls[index];
    *call = (struct call_across){.passage = passage,
                                 .top = (uintptr_t)passage,
                                 .loan_count = index ? call[-1].loan_count : 0};
    uintptr_t top = index ? call[-1].top : cell->own_stack.end - MANY_ARGUMENT_BYTES;
    uintptr_t reason = passage->registers.reason, function = passage->registers.function;
    const uintptr_t *arguments = passage->registers.arguments;
    size_t size = reason == CROSS_CALLBACK ? MANY_ARGUMENT_BYTES : 0;
    const struct entry *entry = NULL;
    if (reason == CROSS_EXPORT) {
        uint32_t number = function;
        if (number - sandbox.tables->first_gate >= sandbox.tables->entry_count)
            stop_running("a stub names no gate of the sandbox; harden the program again");
        const struct table_gate *gate = &sealed.gates[number];
        entry = &sandbox.entries[number - sandbox.tables->first_gate];
        function = sealed.biases[gate->image] + gate->address;
        size = stack_arguments(passage, gate, entry);
    } else if (reason == CROSS_SIGNAL && !bytes_hold(cell->own_stack, call->top)) {
        // The handler asked for an alternate stack, and stays there.
        top = call->top;
        call->top = ((const ucontext_t *)arguments[2])->uc_mcontext.gregs[REG_RSP];
    }
    if (side.is_inside)
        reveal_program(cell);
    else
        loans_find(cell, call, entry);

    struct registers *registers = (struct registers *)((top - RED_ZONE - size) & -16UL) - 1;
    move_bytes(registers, &passage->registers, sizeof *registers);
    move_bytes(registers + 1, passage + 1, size);
    registers->function = function;
    side.last_doubted = 0;
    cell->depth = index + 1;
    if (reason == CROSS_JUMP && arguments[3])
        abandon(cell, arguments[3], !side.is_inside);
    if (thread.level)
        leave_domains_for(call);
    change_side(cell);
    return (struct departure){registers, index};
}

struct passage *sandbox_return(unsigned index, uintptr_t result, bool is_exception) {
    struct cell *cell = side.cell;
    if (index >= cell->depth || index % 2 == side.is_inside)
        stop_running("violation: a call into the sandbox or out of it returned out of turn");
    const struct call_across *call = &cell->calls[index];
    if (side.is_inside)
        reveal_program(cell);
    else if (result == side.last_doubted || is_exception)
        arenas_hand_over(result);
    cell->depth = index;
    if (call->domain_level)
        return_to_domains(call);
    change_side(cell);
    return call->passage;
}

void sandbox_dispatch(dispatcher *dispatch, int number, struct signal_frame *frame,
                      bool has_handler) {
    if (side.is_inside)
        sandbox_cross(number, (uintptr_t)&frame->info, (uintptr_t)context_of(frame), has_handler,
                      dispatch, CROSS_SIGNAL);
    else
        dispatch(number, &frame->info, context_of(frame), has_handler);
}

struct jump_request {
    jumper *real;
    struct __jmp_buf_tag *buffer;
    int value;
    uintptr_t stack;
};

static void jump_back_in(const struct jump_request *request) {
    sandbox_cross((uintptr_t)request->buffer, request->value, 0, request->stack, request->real,
                  CROSS_JUMP);
}

void sandbox_jump(void (*jump)(jumper *, struct __jmp_buf_tag *, int), jumper *real,
                  struct __jmp_buf_tag *buffer, int value, uintptr_t stack, uintptr_t instruction) {
    struct jump_request request = {real, buffer, value, stack};
    if (side.is_inside)
        key_open();
    bool leads_inside = side.cell && side.cell->depth &&
                        (bytes_hold(side.cell->own_stack, stack) ||
                         (side.is_inside && is_inside_code(instruction)));
    if (leads_inside && side.is_inside)
        ACROSS(jump_back_in, &request);
    else if (leads_inside)
        jump_back_in(&request);
    else if (side.is_inside)
        sandbox_cross((uintptr_t)real, (uintptr_t)buffer, value, stack, jump, CROSS_JUMP);
    else if (side.cell)
        abandon(side.cell, stack, false);
    jump(real, buffer, value);
    __builtin_unreachable();
}

// The gate catches every exception, and throws it again on the other side.
_Unwind_Reason_Code sandbox_personality(int version, _Unwind_Action actions,
                                        _Unwind_Exception_Class class,
                                        struct _Unwind_Exception *exception,
                                        struct _Unwind_Context *context) {
    (void)version, (void)class, (void)context;
    if (actions & _UA_SEARCH_PHASE)
        return _URC_HANDLER_FOUND;
    sandbox_return_exception(exception, sandbox_prepare()->depth - 1);
}

_Noreturn void sandbox_throw(void *exception) {
    rethrow(exception);
    stop_running("an exception crossed the sandbox's gate, and nothing catches it");
}
