// Ways out of the domain that do not return through the gate: longjmp and exceptions.
#undef _FORTIFY_SOURCE // It would rename the functions that this file defines.

#include "signals.h"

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
    for (unsigned image = 1; image < sealed.tables->image_count; image++)
        if (instruction - sealed.biases[image] < sealed.images[image].size)
            return true;
    return !is_on_protected_stack((uintptr_t)__builtin_frame_address(0)) && !is_above_gate(target);
}

struct jump {
    void (*real)(struct __jmp_buf_tag *, int);
    struct __jmp_buf_tag *buffer;
    int value;
};

// A handler may jump back into the library call, or the callback, that its signal interrupted.
void jump_inside(const struct jump *jump) {
    uintptr_t target = saved_pointer(jump->buffer, JMPBUF_RSP);
    while (thread.interruption && target >= (uintptr_t)thread.top) {
        const struct interruption *left = thread.interruption;
        thread.top = left->top;
        thread.caller = left->caller;
        thread.interruption = left->earlier;
    }
    jump->real(jump->buffer, jump->value);
    __builtin_unreachable();
}

static _Noreturn void jump(void (*real)(struct __jmp_buf_tag *, int), struct __jmp_buf_tag *buffer,
                           int value) {
    uintptr_t target = saved_pointer(buffer, JMPBUF_RSP);
    if (is_on_protected_stack(target))
        call_service(SERVICE_JUMP, &(struct jump){real, buffer, value}, 0);
    if (thread.inside && stays_inside(target, saved_pointer(buffer, JMPBUF_RIP)))
        real(buffer, value);
    // Leaving a handler gives up the library call that its signal interrupted.
    for (struct interruption *left = thread.interruption;
         left && (target < left->lowest || target > (uintptr_t)left); left = left->earlier) {
        thread.top = left->top;
        thread.interruption = left->earlier;
    }
    if (thread.inside)
        leave_domain(buffer, value, real);
    real(buffer, value);
    __builtin_unreachable();
}

#define JUMP(name)                                                                                 \
    EXPORT void name(struct __jmp_buf_tag buffer[1], int value) {                                  \
        jump(NEXT(name), buffer, value);                                                           \
    }

JUMP(longjmp)
JUMP(_longjmp)
JUMP(siglongjmp)
JUMP(__longjmp_chk) // NOLINT(bugprone-reserved-identifier): `longjmp` under _FORTIFY_SOURCE.

// The unwinder calls this when an exception or a cancelled thread reaches a gate. It is running on
// the protected stack, so unwinding starts afresh from the gate's caller.
_Unwind_Reason_Code gate_personality(int version, _Unwind_Action actions,
                                     _Unwind_Exception_Class class,
                                     struct _Unwind_Exception *exception,
                                     struct _Unwind_Context *context) {
    (void)version, (void)class, (void)context;
    if (!(actions & _UA_CLEANUP_PHASE) || !thread.inside)
        return _URC_CONTINUE_UNWIND;
    void *resume = dlsym(RTLD_DEFAULT, "_Unwind_Resume");
    void *library = resume ? NULL : dlopen("libgcc_s.so.1", RTLD_NOW);
    if (library)
        resume = dlsym(library, "_Unwind_Resume");
    if (!resume)
        stop_running("an exception cannot leave the domain without libgcc_s.so.1; install it");
    leave_domain(exception, 0, resume);
}
