// Ways out of a domain that do not return through the gate: longjmp and exceptions.
#undef _FORTIFY_SOURCE // It would rename the functions that this file defines.

#include "own.h"
#include "places.h"
#include "sandbox/hooks.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <unwind.h>

enum { JMPBUF_RSP = 6, JMPBUF_RIP = 7, MANGLING_ROTATION = 17 };

// glibc stores pointers mixed with a guard from the thread's control block.
static uintptr_t saved_pointer(const struct __jmp_buf_tag *buffer, int index) {
    uintptr_t guard;
    __asm__("mov %%fs:0x30, %0" : "=r"(guard));
    uintptr_t stored = buffer->__jmpbuf[index];
    return (stored >> MANGLING_ROTATION | stored << (64 - MANGLING_ROTATION)) ^ guard;
}

// Every thread but the first has its control block at the top of its stack.
static bool is_above_gate(uintptr_t target) {
    uintptr_t gate = (uintptr_t)thread.caller;
    uintptr_t control_block = (uintptr_t)__builtin_thread_pointer();
    return target > gate && (control_block < gate || target < control_block);
}

// A library may keep stacks of its own, and jump to them or, in a callback, within them.
static bool stays_inside(uintptr_t target, uintptr_t instruction) {
    return library_at(instruction) ||
           (!is_on_protected_stack((uintptr_t)__builtin_frame_address(0)) &&
            !is_above_gate(target));
}

struct jump {
    jumper *real;
    struct __jmp_buf_tag *buffer;
    int value;
    struct position position; // The thread's, before the gate to `jump_inside`.
};

// The oldest crossing that a jump to `target` abandons, or NULL.
static const struct crossing *last_abandoned(const struct crossing *newest, void *target) {
    const struct crossing *last = NULL;
    for (const struct crossing *each = newest; each; each = each->earlier) {
        if (thread_stack_at(each) != thread_stack_at(target))
            continue;
        if ((const void *)each > target)
            break;
        last = each;
    }
    return last;
}

// A jump to a protected stack may cross inner gates, and may lead from a handler back into the
// library call, or the callback, that its signal interrupted.
void jump_inside(const struct jump *request) {
    struct jump jump = *request;
    char *spare_stack = thread.position.tops[CONNECTION];
    void *target = (void *)saved_pointer(jump.buffer, JMPBUF_RSP);
    const struct crossing *last = last_abandoned(jump.position.crossing, target);
    for (const struct crossing *left = NULL; left != last;) {
        left = jump.position.crossing;
        jump.position.tops[thread_stack_at(left)] = left->top;
        jump.position.crossing = left->earlier;
        if (thread.interruption && thread.interruption->position.crossing == left) {
            thread.caller = thread.interruption->caller;
            thread.diverted_return = ((const struct suspension *)left)->diverted_return;
            thread.interruption = thread.interruption->earlier;
        }
    }
    thread.position = jump.position;
    if (thread_stack_at(target) == CONNECTION)
        call_lowered(jump.buffer, jump.value, jump.real, spare_stack);
    jump.real(jump.buffer, jump.value);
    __builtin_unreachable();
}

static _Noreturn void jump(jumper *real, struct __jmp_buf_tag *buffer, int value) {
    uintptr_t target = saved_pointer(buffer, JMPBUF_RSP);
    if (thread.own_diverted)
        own_admission_abandon();
    if (is_on_protected_stack(target))
        call_service(SERVICE_JUMP, &(struct jump){real, buffer, value, thread.position}, 0,
                     LONG_TERM);
    if (thread.level && stays_inside(target, saved_pointer(buffer, JMPBUF_RIP)))
        real(buffer, value);
    // Leaving a handler gives up the library call that its signal interrupted.
    struct interruption *kept = thread.interruption;
    while (kept && (target < kept->lowest || target > (uintptr_t)kept))
        kept = kept->earlier;
    if (thread.level || kept != thread.interruption) {
        thread.interruption = kept;
        thread.position = thread_resting_position();
    }
    if (thread.level)
        leave_domains(buffer, value, real);
    real(buffer, value);
    __builtin_unreachable();
}

static _Noreturn void jump_anywhere(jumper *real, struct __jmp_buf_tag *buffer, int value) {
    if (sandbox_jump)
        sandbox_jump(jump, real, buffer, value, saved_pointer(buffer, JMPBUF_RSP),
                     saved_pointer(buffer, JMPBUF_RIP));
    jump(real, buffer, value);
}

#define JUMP(name)                                                                                 \
    EXPORT void name(struct __jmp_buf_tag buffer[1], int value) {                                  \
        jump_anywhere(NEXT(name), buffer, value);                                                  \
    }

JUMP(longjmp)
JUMP(_longjmp)
JUMP(siglongjmp)
JUMP(__longjmp_chk) // NOLINT(bugprone-reserved-identifier): `longjmp` under _FORTIFY_SOURCE.

static void *find_unwinder(const char *name) {
    void *function = dlsym(RTLD_DEFAULT, name);
    void *library = function ? NULL : dlopen("libgcc_s.so.1", RTLD_NOW);
    if (library)
        function = dlsym(library, name);
    if (!function)
        stop_running("an exception cannot leave the domain without libgcc_s.so.1; install it");
    return function;
}

void *find_resume(void) {
    return find_unwinder("_Unwind_Resume");
}

void rethrow(void *exception) {
    ((void (*)(void *))find_unwinder("_Unwind_Resume_or_Rethrow"))(exception);
    void (*begin_catch)(void *) = dlsym(RTLD_DEFAULT, "__cxa_begin_catch");
    void (*terminate)(void) = dlsym(RTLD_DEFAULT, "_ZSt9terminatev");
    if (begin_catch && terminate) {
        begin_catch(exception);
        terminate();
    }
}

// The unwinder calls these when an exception or a cancelled thread reaches a gate. It is running on
// the callee's stack, so unwinding starts afresh from the gate's caller.
#define PERSONALITY(name, gate_level, leave)                                                       \
    _Unwind_Reason_Code name(int version, _Unwind_Action actions, _Unwind_Exception_Class class,   \
                             struct _Unwind_Exception *exception,                                  \
                             struct _Unwind_Context *context) {                                    \
        (void)version, (void)class, (void)context;                                                 \
        if (actions & _UA_CLEANUP_PHASE && thread.level == (gate_level))                           \
            (leave);                                                                               \
        return _URC_CONTINUE_UNWIND;                                                               \
    }

PERSONALITY(outer_personality, LEVEL_CONNECTION, leave_domains(exception, 0, find_resume()))
PERSONALITY(raising_personality, LEVEL_LONG_TERM, leave_raised(exception, find_resume()))
PERSONALITY(lowering_personality, LEVEL_CONNECTION, leave_lowered(exception))
