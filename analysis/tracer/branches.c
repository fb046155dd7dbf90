// Only short ways count, with no call and no loop around the branch. A loop that ends on a secret
// counts its length, and a check for an error would steer all the rest of its function.
#include "branches.h"

enum { LONGEST_WAY = 128, MOST_STEERED_BLOCKS = 32 };

// Values of an instruction's `join` that are no offset.
enum { JOIN_UNKNOWN, JOIN_NONE, JOIN_AT_RETURN };

// The instructions that one way reaches, nearest first.
struct way {
    app_pc reached[LONGEST_WAY];
    unsigned count;
    unsigned done;
    bool only_returns;
};

static bool reaches(const struct way *way, const uint8_t *address) {
    for (unsigned i = 0; i < way->count; i++)
        if (way->reached[i] == address)
            return true;
    return false;
}

static void reach(struct way *way, app_pc address) {
    if (way->count == LONGEST_WAY)
        way->only_returns = false;
    else if (!reaches(way, address))
        way->reached[way->count++] = address;
}

static void step(void *context, instr_t *instr, struct way *way) {
    instr_reset(context, instr);
    app_pc next = decode(context, way->reached[way->done++], instr);
    if (next && instr_is_return(instr))
        return;
    if (!next || instr_is_call(instr) || instr_is_mbr(instr) || instr_is_interrupt(instr) ||
        instr_is_undefined(instr)) {
        way->only_returns = false;
        return;
    }
    if (!instr_is_ubr(instr))
        reach(way, next);
    if (instr_is_cti(instr))
        reach(way, instr_get_branch_target_pc(instr));
}

static uint64_t search(void *context, instr_t *instr, app_pc branch, uintptr_t bias) {
    app_pc next = decode(context, branch, instr);
    if (!next || !instr_is_cbr(instr))
        return JOIN_NONE;
    struct way ways[2] = {{{next}, 1, 0, true}, {{instr_get_branch_target_pc(instr)}, 1, 0, true}};
    while (ways[0].done < ways[0].count || ways[1].done < ways[1].count) {
        for (struct way *way = ways; way < ways + 2; way++) {
            if (way->done == way->count)
                continue;
            app_pc address = way->reached[way->done];
            if (address == branch)
                return JOIN_NONE;
            if (reaches(&ways[way == ways], address))
                return (uintptr_t)address - bias;
            step(context, instr, way);
        }
    }
    return ways[0].only_returns && ways[1].only_returns ? JOIN_AT_RETURN : JOIN_NONE;
}

static uint64_t find_join(const struct instruction *branch) {
    void *context = dr_get_current_drcontext();
    uintptr_t bias = config.images[branch->image].bias;
    instr_t *instr = instr_create(context);
    uint64_t join = search(context, instr, (app_pc)(bias + branch->offset), bias);
    instr_destroy(context, instr);
    return join;
}

void branches_start_steering(struct thread *thread, const struct block *block) {
    struct instruction *branch = block->instructions[block->instruction_count - 1];
    if (thread->steered_blocks_left || !branch->image)
        return;
    if (branch->join == JOIN_UNKNOWN)
        branch->join = find_join(branch);
    thread->join = branch->join;
    thread->steered_blocks_left = branch->join == JOIN_NONE ? 0 : MOST_STEERED_BLOCKS;
}

unsigned branches_count_steered(struct thread *thread, const struct block *block) {
    unsigned count = block->flow_count;
    thread->steered_blocks_left = block->leaves_function ? 0 : thread->steered_blocks_left - 1;
    if (thread->join < block->instructions[0]->offset ||
        thread->join > block->instructions[block->instruction_count - 1]->offset)
        return count;
    thread->steered_blocks_left = 0;
    while (count && block->flows[count - 1].at->offset >= thread->join)
        count--;
    return count;
}
