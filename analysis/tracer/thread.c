// The shadow call stack. Frames are matched by stack address, so longjmp and exceptions, which
// skip returns, cannot put it out of step.
#include "thread.h"

#include "store.h"

uint64_t thread_serial;

void thread_call(struct thread *thread, struct instruction *call, uintptr_t slot) {
    // A signal may be delivered on another stack, whose addresses say nothing about this one.
    while (call && thread->depth && thread->frames[thread->depth - 1].slot <= slot)
        thread->depth--;
    if (thread->depth == MOST_FRAMES)
        fail("the call stack is too deep to trace");
    bool inside = call && is_inside(thread, call);
    thread->frames[thread->depth++] =
        (struct frame){.slot = slot, .call = call, .serial = ++thread_serial, .inside = inside};
}

void thread_return(struct thread *thread, uintptr_t slot) {
    for (unsigned depth = thread->depth; depth; depth--) {
        if (thread->frames[depth - 1].slot == slot) {
            thread->depth = depth - 1;
            return;
        }
    }
}
