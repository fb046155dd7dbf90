// A masked copy also branches on what kind of pointer it has, and its ways may never meet again. So
// which branches count, and where they end, is read from the stock code beside it.
#include "steering.h"

#include "../branches.h"
#include "../workload/settings.h"

static uint64_t original_of(const struct instruction *at) {
    const struct image_settings *known = &settings.images[at->image];
    const struct mask_origin *origins = (void *)(config.images[at->image].bias + known->origins);
    size_t low = 0, high = known->origin_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (origins[middle].copy <= at->offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low ? origins[low - 1].original : 0;
}

static bool leaves_function(const struct instruction *at) {
    void *context = dr_get_current_drcontext();
    instr_t *instr = instr_create(context);
    bool leaves = !at->offset ||
                  !decode(context, (byte *)(config.images[at->image].bias + at->offset), instr) ||
                  instr_is_call(instr) || instr_is_mbr(instr);
    instr_destroy(context, instr);
    return leaves;
}

void steering_prepare(struct code *code) {
    if (!spans_hold(settings.images[code->first->image].copies, code->first->offset))
        return;
    struct instruction *last = store_take(sizeof *last);
    *last = (struct instruction){.image = code->last->image, .offset = original_of(code->last)};
    code->original_last = last;
    // A copy calls helpers where the stock code calls nothing.
    code->block->leaves_function = code->block->leaves_function && leaves_function(last);
    if (!last->offset)
        code->block->branch_flags = 0;
}

unsigned steering_enter(struct task *task, const struct code *code) {
    struct thread *thread = &task->thread;
    const struct block *block = code->block;
    if (!thread->steered_blocks_left || code->first->role == ROLE_SYSTEM)
        return 0;
    if (!code->original_last)
        return branches_count_steered(thread, block);
    thread->steered_blocks_left = block->leaves_function ? 0 : thread->steered_blocks_left - 1;
    unsigned count = 0;
    for (unsigned i = 0; i < block->instruction_count; i++) {
        if (original_of(block->instructions[i]) == thread->join) {
            thread->steered_blocks_left = 0;
            break;
        }
        count += count < block->flow_count && block->flows[count].at == block->instructions[i];
    }
    return count;
}

void steering_leave(struct task *task, const struct code *code) {
    struct instruction *last = code->original_last ? code->original_last : code->last;
    branches_leave(&task->thread, &(struct block){.branch_flags = code->block->branch_flags,
                                                  .instruction_count = 1,
                                                  .instructions = &last});
}
