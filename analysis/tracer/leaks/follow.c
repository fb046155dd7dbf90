#include "follow.h"

#include "../branches.h"
#include "../shadow.h"
#include "../special.h"
#include "../words.h"
#include "../workload/layout.h"
#include "capture.h"
#include "hardened.h"
#include "judge.h"
#include "steering.h"

enum { MOST_CAPTURED = 2 * 32 + 5 * BLOCK_SIZE, LARGEST_ENTRY = 4 };

// One flow as it runs.
struct run {
    struct task *task;
    const struct flow *flow;
    const struct detail *detail;
    const uint64_t *addresses;
    bool is_steered;
};

void follow_start_thread(struct task *task, void *context) {
    if (!task->values)
        task->values =
            store_reserve((size_t)(BUFFERED_BLOCKS + 1) * BLOCK_INSTRUCTIONS * MOST_CAPTURED);
    task->next_value = task->thread.slots->next_value = task->values;
    hardened_start_thread(context);
}

void follow_range(struct task *task, struct instruction *at, uintptr_t start, size_t size) {
    judge_overwritten(start, start + size);
    // The elements of a masked store or a scatter come one by one, and each block is written once.
    struct written *last = task->written_count ? &task->written[task->written_count - 1] : NULL;
    if (last && start >= last->end && start / BLOCK_SIZE == (last->end - 1) / BLOCK_SIZE)
        last->end = start + size;
    else if (task->written_count < MOST_WRITTEN)
        task->written[task->written_count++] = (struct written){at, start, start + size};
}

// As in `compile.c`, so that what the checker takes for secret is what a plan does.
static uint8_t index_tags(const struct thread *thread, const struct operand *input,
                          uintptr_t address) {
    uint64_t tags = *(const word *)&thread->registers[input->tags] |
                    *(const word *)&thread->registers[input->index];
    if (!(tags & PICKING_TAGS * EACH_BYTE))
        return 0;
    tags &= DIRECT_TAGS * EACH_BYTE;
    bool is_table = config_image_at(address) || (input->size <= LARGEST_ENTRY && tags <= 0xff);
    return tags && is_table ? TAG_SECRET : TAG_STEERED;
}

static struct source *source_at(uintptr_t address) {
    const struct object *object = layout_object(LEVEL_VARIABLE, address);
    object = object ? object : layout_object(LEVEL_BLOCK, address);
    return object ? object->source : NULL;
}

static inline uint64_t read_input(const struct run *run, const struct operand *input, vector *to,
                                  const unsigned words) {
    const uint8_t *tags = &run->task->thread.registers[input->tags];
    uint64_t picked = 0, all = 0;
    if (input->record != IN_REGISTER) {
        uintptr_t address = run->addresses[input->record];
        picked = index_tags(&run->task->thread, input, address) * EACH_BYTE;
        tags = shadow_tags(address);
        if (*tags & TAG_COPY && settings.names_memory)
            source_was_read(source_at(address));
    }
    for (size_t w = 0; w < words; w++) {
        to->words[w] = 8 * w < input->size
                           ? low_bytes(((const word *)tags)[w] | picked, input->size - 8 * w)
                           : 0;
        all |= to->words[w];
    }
    return all;
}

// Spills and generators belong to no statement of the program, so no branch of it steers them.
static uint8_t steering(const struct run *run, uintptr_t address) {
    return run->is_steered && !run->detail->is_generator && hardened_share_at(address) != SHARE_MASK
               ? TAG_STEERED
               : 0;
}

static void judge_blocks(const struct run *run, uintptr_t start, uintptr_t end) {
    const uint8_t *value = run->task->next_value + run->detail->captured_size;
    for (uintptr_t stop; start < end; start = stop, value += BLOCK_SIZE) {
        stop = (start | (BLOCK_SIZE - 1)) + 1 < end ? (start | (BLOCK_SIZE - 1)) + 1 : end;
        judge_write(run->task, run->flow->at, start, stop, value);
    }
}

static inline void store(const struct run *run, const struct operand *output, const vector *value) {
    uintptr_t address = run->addresses[output->record];
    uint64_t kept = UINT64_MAX, added = steering(run, address) * EACH_BYTE, touched = 0;
    const struct source *source = settings.names_memory ? source_at(address) : NULL;
    if (source && (source->is_public || source->kind != SOURCE_ENVIRONMENT)) {
        kept = 0;
        added = source->is_public ? 0 : COPY_TAGS * EACH_BYTE;
    }
    uint8_t *tags = shadow_tags(address);
    for (size_t w = 0; 8 * w < output->size; w++) {
        uint64_t part = (value->words[w] & kept) | added;
        touched |= ((word *)tags)[w] | part;
        set_low_bytes(tags + 8 * w, output->size - 8 * w, part);
    }
    if (touched)
        judge_overwritten(address, address + output->size);
    if (run->detail->stored_blocks)
        judge_blocks(run, address, address + output->size);
    else
        follow_range(run->task, run->flow->at, address, output->size);
}

static inline void write_output(const struct run *run, const struct operand *output,
                                const vector *value) {
    if (output->record != IN_REGISTER) {
        store(run, output, value);
        return;
    }
    uint8_t *tags = &run->task->thread.registers[output->tags];
    uint64_t added = run->is_steered ? TAG_STEERED * EACH_BYTE : 0;
    for (size_t w = 0; 8 * w < output->cleared; w++)
        set_low_bytes(
            tags + 8 * w, output->cleared - 8 * w,
            8 * w < output->size ? low_bytes(value->words[w] | added, output->size - 8 * w) : 0);
}

static bool apply_shape(const struct run *run, const vector *inputs, vector *value) {
    const struct operand *output = &run->flow->outputs[0];
    for (size_t w = 0; output->record == IN_REGISTER && 8 * w < output->size; w++)
        value->words[w] = ((const word *)&run->task->thread.registers[output->tags])[w];
    return shape_apply(run->detail->shape, run->flow, inputs, run->addresses, run->task->next_value,
                       value);
}

static inline __attribute__((always_inline)) void run_data_flow(const struct run *run,
                                                                const unsigned words) {
    const struct flow *flow = run->flow;
    const struct shape *shape = run->detail->shape;
    static vector inputs[MOST_INPUTS], value;
    uint64_t all = 0;
    for (unsigned i = 0; i < flow->input_count; i++)
        all |= read_input(run, &flow->inputs[i], &inputs[i], words);
    if (shape && shape->kind == SHAPE_SWAP) {
        write_output(run, &flow->outputs[0], &inputs[1]);
        write_output(run, &flow->outputs[1], &inputs[0]);
        return;
    }
    uint8_t chosen = flow_read_flags(&run->task->thread, flow);
    // A legacy instruction may keep tagged bytes of its result without naming it as a source.
    bool is_shaped =
        shape && (all || shape->kind == SHAPE_PERMUTE) && apply_shape(run, inputs, &value);
    if (is_shaped) {
        value.words[0] |= chosen * EACH_BYTE;
        all = low_bytes(value.words[0], flow->outputs[0].size);
    }
    uint8_t mixed = flow->compares ? tags_chosen(fold(all)) : fold(all);
    for (unsigned w = 0; !is_shaped && w < words; w++) {
        value.words[w] = (chosen | (flow->kind == FLOW_MIX ? mixed : 0)) * EACH_BYTE;
        for (unsigned i = 0; flow->kind == FLOW_COPY && i < flow->input_count; i++)
            value.words[w] |= inputs[i].words[w];
    }
    flow_write_flags(&run->task->thread, flow, mixed | chosen);
    for (unsigned i = 0; i < flow->output_count; i++)
        write_output(run, &flow->outputs[i], &value);
}

static void run_call(const struct run *run) {
    judge_overwritten(run->addresses[0], run->addresses[0] + 8);
    set_low_bytes(shadow_tags(run->addresses[0]), 8, 0);
    if (run->flow->at->role != ROLE_SYSTEM)
        run->task->last_call = run->flow->at;
}

void follow_block(struct task *task, const struct code *code, const uint64_t *record,
                  unsigned count) {
    const struct block *block = code->block;
    unsigned steered = steering_enter(task, code);
    struct run run = {.task = task, .addresses = record + RECORD_HEADER};
    task->code = code;
    task->stack_pointer = record[1];
    for (unsigned i = 0; i < count; i++) {
        run.flow = &block->flows[i];
        run.detail = &code->details[i];
        run.is_steered = i < steered && branches_steer(run.flow);
        if (run.flow->kind <= FLOW_MIX && !run.flow->wide)
            run_data_flow(&run, 1);
        else if (run.flow->kind <= FLOW_MIX)
            run_data_flow(&run, VECTOR_SIZE / 8);
        else if (run.flow->kind == FLOW_CALL)
            run_call(&run);
        else if (run.flow->kind != FLOW_RETURN)
            special_run(&task->thread, run.flow, run.addresses);
        run.addresses += run.flow->recorded;
        task->next_value += run.detail->captured_size + BLOCK_SIZE * run.detail->stored_blocks;
    }
    steering_leave(task, code);
}

void follow_end_batch(struct task *task) {
    task->next_value = task->thread.slots->next_value = task->values;
    for (const struct written *range = task->written; range < task->written + task->written_count;
         range++)
        judge_range(task, range->at, range->start, range->end);
    task->written_count = 0;
}
