#include "propagate.h"

#include "objects.h"
#include "special.h"
#include "words.h"

enum { WORDS = VECTOR_SIZE / 8 };

// An entry picked from a table by a secret index is a secret: that is how base64 is decoded.
// Tables on the heap or the stack are left out, since a tagged pointer there is only a length.
static inline uint64_t index_tags(const struct thread *thread, const struct operand *operand,
                                  uintptr_t address) {
    uint64_t tags = *(const word *)&thread->registers[operand->tags] |
                    *(const word *)&thread->registers[operand->index];
    return tags && config_image_at(address) ? fold(tags) * EACH_BYTE : 0;
}

static inline __attribute__((always_inline)) void run_data_flow(struct thread *thread,
                                                                const struct flow *flow,
                                                                const uint64_t *addresses,
                                                                const unsigned words) {
    uint64_t value[WORDS];
    uint64_t all = 0;
    for (unsigned w = 0; w < words; w++)
        value[w] = 0;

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
            flow->at->loaded |= fold(read);
        all |= read;
    }
    if (flow->recorded && all & TAG_LONG_TERM * EACH_BYTE)
        calls.nodes[thread->node].secret_accesses++;
    if (all && flow->kind == FLOW_MIX)
        for (unsigned w = 0; w < words; w++)
            value[w] = fold(all) * EACH_BYTE;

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
            flow->at->stored |= fold(written);
            objects_note_secret(thread, flow->at, address, size, fold(written));
        }
    }
}

static void run_flows(struct thread *thread, const struct flow *flow, unsigned count,
                      const uint64_t *addresses) {
    for (const struct flow *end = flow + count; flow < end; addresses += flow++->recorded) {
        if (flow->kind <= FLOW_MIX && !flow->wide) {
            run_data_flow(thread, flow, addresses, 1);
        } else if (flow->kind <= FLOW_MIX) {
            run_data_flow(thread, flow, addresses, WORDS);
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

static void run_records(struct thread *thread, const uint64_t *faulted) {
    const uint64_t *end = thread->slots->next_record;
    for (const uint64_t *record = thread->records; record < end;) {
        struct block *block = (struct block *)*record;
        const uint64_t *next = record + block->record_size;
        unsigned count = block->flow_count;
        while (faulted && next == end && count && block->flows[count - 1].at->offset >= *faulted)
            count--;
        block->runs++;
        calls_run_block(thread, block);
        run_flows(thread, block->flows, count, record + RECORD_HEADER);
        record = next;
    }
    thread->slots->next_record = thread->records;
    thread->slots->blocks_left = BUFFERED_BLOCKS;
}

void propagate_records(struct thread *thread) {
    run_records(thread, NULL);
}

void propagate_until_fault(struct thread *thread, uint64_t offset) {
    run_records(thread, &offset);
}
