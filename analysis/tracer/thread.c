// The shadow call stack. Frames are matched by stack address, so longjmp and exceptions, which
// skip returns, cannot put it out of step.
#include "thread.h"

#include "calls.h"
#include "shadow.h"

uint64_t thread_serial;

// Tags that were left in a frame would make the next one there look as if it held a secret.
static void drop_frame(struct thread *thread) {
    calls_leave(thread);
    const struct frame *frame = &thread->frames[--thread->depth];
    shadow_fill(frame->lowest_secret, frame->slot - frame->lowest_secret, 0);
}

void thread_note_tags(struct thread *thread, uintptr_t address) {
    struct frame *frame = thread->depth ? &thread->frames[thread->depth - 1] : NULL;
    if (frame && address < frame->lowest_secret && frame->slot - address <= LARGEST_FRAME)
        frame->lowest_secret = address;
}

void thread_call(struct thread *thread, struct instruction *call, uintptr_t slot) {
    // A signal may be delivered on another stack, whose addresses say nothing about this one.
    while (call && thread->depth && thread->frames[thread->depth - 1].slot <= slot) {
        calls_leave(thread);
        thread->depth--;
    }
    if (thread->depth == MOST_FRAMES)
        fail("the call stack is too deep to trace");
    bool inside = call && is_inside(thread, call);
    thread->frames[thread->depth++] = (struct frame){.slot = slot,
                                                     .call = call,
                                                     .serial = ++thread_serial,
                                                     .lowest_secret = slot,
                                                     .caller = thread->node,
                                                     .inside = inside};
    if (!call)
        thread->node = 0;
}

void thread_return(struct thread *thread, uintptr_t slot) {
    unsigned depth = thread->depth;
    while (depth && thread->frames[depth - 1].slot != slot)
        depth--;
    while (depth && thread->depth >= depth)
        drop_frame(thread);
}
