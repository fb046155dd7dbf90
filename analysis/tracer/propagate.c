// Replays what a thread recorded, and so moves tags.
#include "branches.h"
#include "objects.h"
#include "observer.h"
#include "special.h"
#include "words.h"

enum { WORDS = VECTOR_SIZE / 8 };

// An entry picked from a table by a secret index is a secret: that is how base64 is decoded.
// On the heap or the stack a tagged pointer is mostly a length, so there the entry is only steered.
static inline uint64_t index_tags(const struct thread *thread, const struct operand *operand,
                                  uintptr_t address) {
    uint64_t tags = *(const word *)&thread->registers[operand->tags] |
                    *(const word *)&thread->registers[operand->index];
    if (!(tags & PICKING_TAGS * EACH_BYTE))
        return 0;
    uint8_t direct = fold(tags) & DIRECT_TAGS;
    return (direct && config_image_at(address) ? direct : TAG_STEERED) * EACH_BYTE;
}

static inline __attribute__((always_inline)) void
run_data_flow(struct thread *thread, const struct flow *flow, const uint64_t *addresses,
              const unsigned words, uint8_t steered) {
    uint64_t value[WORDS];
    uint64_t all = 0;
    uint8_t implicit = flow_read_flags(thread, flow) | steered;
    for (unsigned w = 0; w < words; w++)
        value[w] = implicit * EACH_BYTE;

    for (unsigned i = 0; i < flow->input_count; i++) {
        const struct operand *input = &flow->inputs[i];
        const uint8_t *tags = &thread->registers[input->tags];
        uint64_t from_index = 0;
        if (input->record != IN_REGISTER) {
            uintptr_t address = addresses[input->record];
            objects_accessed(thread, flow->at, address, input->size);
            from_index = index_tags(thread, input, address);
            tags = shadow_tags(address);
        }
        uint64_t read = 0;
        for (unsigned w = 0; w < words && 8 * w < input->size; w++) {
            uint64_t part = *(const word *)(tags + (size_t)8 * w) | from_index;
            part = low_bytes(part, input->size - 8 * w);
            value[w] |= part;
            read |= part;
        }
        if (read && input->record != IN_REGISTER)
            flow->at->loaded |= fold(read) & DIRECT_TAGS;
        all |= read;
    }
    if (flow->recorded && all & TAG_LONG_TERM * EACH_BYTE)
        calls.nodes[thread->node].secret_accesses++;
    if (all && flow->kind == FLOW_MIX)
        for (unsigned w = 0; w < words; w++)
            value[w] =
                ((flow->compares ? tags_chosen(fold(all)) : fold(all)) | implicit) * EACH_BYTE;
    if (flow->flags_written)
        flow_write_flags(thread, flow, fold(all) | implicit);

    for (unsigned i = 0; i < flow->output_count; i++) {
        const struct operand *output = &flow->outputs[i];
        bool in_memory = output->record != IN_REGISTER;
        uintptr_t address = in_memory ? addresses[output->record] : 0;
        uint8_t *tags = in_memory ? shadow_tags(address) : &thread->registers[output->tags];
        unsigned size = in_memory ? output->size : output->cleared;
        uint64_t written = 0;
        for (unsigned w = 0; w < words && 8 * w < size; w++) {
            uint64_t part = 8 * w < output->size ? low_bytes(value[w], output->size - 8 * w) : 0;
            set_low_bytes(tags + (size_t)8 * w, size - 8 * w, part);
            written |= part;
        }
        if (!in_memory)
            continue;
        objects_accessed(thread, flow->at, address, size);
        if (written) {
            flow->at->stored |= fold(written) & DIRECT_TAGS;
            objects_note_secret(thread, flow->at, address, size, fold(written));
        }
    }
}

static void run_flows(struct thread *thread, const struct flow *flow, unsigned count,
                      unsigned steered_count, const uint64_t *addresses) {
    const struct flow *join = flow + steered_count;
    for (const struct flow *end = flow + count; flow < end; addresses += flow++->recorded) {
        uint8_t steered = flow < join && branches_steer(flow) ? TAG_STEERED : 0;
        if (flow->kind <= FLOW_MIX && !flow->wide) {
            run_data_flow(thread, flow, addresses, 1, steered);
        } else if (flow->kind <= FLOW_MIX) {
            run_data_flow(thread, flow, addresses, WORDS, steered);
        } else if (flow->kind == FLOW_CALL) {
            set_low_bytes(shadow_tags(addresses[0]), 8, 0);
            thread_call(thread, flow->at, addresses[0]);
        } else if (flow->kind == FLOW_RETURN) {
            thread_return(thread, addresses[0]);
        } else {
            special_run(thread, flow, addresses);
        }
    }
}

void observer_replay(struct thread *thread, const uint64_t *faulted) {
    const uint64_t *end = thread->slots->next_record;
    for (const uint64_t *record = thread->records; record < end;) {
        struct block *block = (struct block *)*record;
        const uint64_t *next = record + block->record_size;
        unsigned count = block->flow_count;
        while (faulted && next == end && count && block->flows[count - 1].at->offset >= *faulted)
            count--;
        block->runs++;
        calls_run_block(thread, block);
        run_flows(thread, block->flows, count, branches_enter(thread, block),
                  record + RECORD_HEADER);
        branches_leave(thread, block);
        record = next;
    }
    thread->slots->next_record = thread->records;
    thread->slots->blocks_left = BUFFERED_BLOCKS;
}
