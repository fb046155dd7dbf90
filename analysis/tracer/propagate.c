#include "propagate.h"

#include "objects.h"

#include <string.h>

#define EACH_BYTE 0x0101010101010101ULL

enum { WORDS = VECTOR_SIZE / 8 };

typedef uint64_t __attribute__((may_alias, aligned(1))) word;

static inline uint64_t low_bytes(uint64_t tags, unsigned count) {
    return count >= 8 ? tags : tags & ((1ULL << 8 * count) - 1);
}

static inline void set_low_bytes(uint8_t *tags, unsigned count, uint64_t value) {
    uint64_t changed = low_bytes(*(word *)tags ^ value, count);
    if (changed)
        *(word *)tags ^= changed;
}

static inline uint8_t fold(uint64_t tags) {
    tags |= tags >> 32;
    tags |= tags >> 16;
    return (uint8_t)(tags | tags >> 8);
}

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

static void note_stored_range(struct thread *thread, struct instruction *at, uintptr_t address,
                              size_t size) {
    objects_accessed(thread, at, address, size);
    uint8_t tags = shadow_union(address, size);
    if (tags) {
        at->stored |= tags;
        objects_note_secret(thread, at, address, size, tags);
    }
}

static void run_range(struct thread *thread, const struct flow *flow, const uint64_t *addresses) {
    unsigned element = flow->outputs[0].size;
    size_t size = addresses[2] * element;
    if (!size)
        return;
    if (flow->kind == FLOW_COPY_RANGE) {
        objects_accessed(thread, flow->at, addresses[1], size);
        flow->at->loaded |= shadow_union(addresses[1], size);
        shadow_copy(addresses[0], addresses[1], size);
    } else {
        shadow_fill(addresses[0], size,
                    fold(low_bytes(*(word *)&thread->registers[GPR(RAX)], element)));
    }
    note_stored_range(thread, flow->at, addresses[0], size);
}

static uint8_t *vector_tags(struct thread *thread, size_t index) {
    return &thread->registers[VECTOR_TAGS + VECTOR_SIZE * index];
}

void propagate_saved_vectors(struct thread *thread, uintptr_t area, bool extended, bool saving) {
    // The compacted layout. The standard one puts the last two parts further on, inside the area.
    static const struct part {
        unsigned offset, first_register, first_byte, size;
    } parts[] = {{160, 0, 0, 16}, {576, 0, 16, 16}, {896, 0, 32, 32}, {1408, 16, 0, 64}};
    unsigned count = !extended ? 1 : proc_avx512_enabled() ? 4 : proc_avx_enabled() ? 2 : 1;
    for (const struct part *part = parts; part < parts + count; part++) {
        for (size_t i = 0; i < 16; i++) {
            uint8_t *saved = shadow_tags(area + part->offset + i * part->size);
            uint8_t *live = vector_tags(thread, part->first_register + i) + part->first_byte;
            memcpy(saving ? saved : live, saving ? live : saved, part->size);
        }
    }
}

static void run_rare_flow(struct thread *thread, const struct flow *flow,
                          const uint64_t *addresses) {
    if (flow->kind == FLOW_COPY_RANGE || flow->kind == FLOW_FILL_RANGE) {
        run_range(thread, flow, addresses);
    } else if (flow->kind == FLOW_SAVE_VECTORS || flow->kind == FLOW_RESTORE_VECTORS) {
        propagate_saved_vectors(thread, addresses[0], flow->wide, flow->kind == FLOW_SAVE_VECTORS);
        thread_note_tags(thread, addresses[0]);
    } else {
        size_t kept = flow->kind == FLOW_CLEAR_UPPER ? 16 : 0;
        for (size_t i = 0; i < 16; i++)
            for (size_t byte = kept; byte < VECTOR_SIZE; byte += 8)
                *(word *)(vector_tags(thread, i) + byte) = 0;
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
            run_rare_flow(thread, flow, addresses);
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
        run_flows(thread, block->flows, count, record + 1);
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

static unsigned masked_element_size(int opcode) {
    switch (opcode) {
    case OP_vmovdqu8:
        return 1;
    case OP_vmovdqu16:
        return 2;
    case OP_vmovdqu64:
    case OP_vmovdqa64:
    case OP_vmovupd:
    case OP_vmovapd:
        return 8;
    default:
        return 4;
    }
}

static uint8_t register_union(const struct thread *thread, reg_id_t reg) {
    unsigned first = flow_register_tags(reg);
    uint8_t tags = 0;
    for (unsigned i = 0; first != NO_TAGS && i < opnd_size_in_bytes(reg_get_size(reg)); i++)
        tags |= thread->registers[first + i];
    return tags;
}

static void run_gather(struct thread *thread, struct instruction *at, instr_t *instr,
                       dr_mcontext_t *state) {
    opnd_t source = instr_get_src(instr, opnd_is_reg(instr_get_src(instr, 0)));
    reg_id_t target = opnd_get_reg(instr_get_dst(instr, 0));
    unsigned size = opnd_size_in_bytes(opnd_get_size(source));
    uint8_t tags = 0;
    app_pc address;
    bool writes;
    for (unsigned i = 0; instr_compute_address_ex(instr, state, i, &address, &writes); i++) {
        objects_accessed(thread, at, (uintptr_t)address, size);
        tags |= shadow_union((uintptr_t)address, size);
        if (config_image_at((uintptr_t)address))
            tags |= register_union(thread, opnd_get_index(source));
    }
    at->loaded |= tags;
    memset(&thread->registers[flow_register_tags(target)], tags | register_union(thread, target),
           opnd_size_in_bytes(reg_get_size(target)));
}

void propagate_scattered(struct thread *thread, struct instruction *at, instr_t *instr,
                         dr_mcontext_t *state) {
    if (instr_is_gather(instr)) {
        run_gather(thread, at, instr, state);
        return;
    }
    opnd_t target = instr_get_dst(instr, 0);
    unsigned size = opnd_size_in_bytes(opnd_get_size(target));
    opnd_t source = instr_get_src(instr, instr_num_srcs(instr) - 1);
    uint8_t tags = opnd_is_reg(source) ? register_union(thread, opnd_get_reg(source)) : 0;
    app_pc address;
    bool writes;
    if (instr_is_scatter(instr)) {
        for (unsigned i = 0; instr_compute_address_ex(instr, state, i, &address, &writes); i++) {
            shadow_fill((uintptr_t)address, size, tags);
            note_stored_range(thread, at, (uintptr_t)address, size);
        }
        return;
    }
    uint64_t mask = state->opmask[opnd_get_reg(instr_get_src(instr, 0)) - DR_REG_K0];
    unsigned element = masked_element_size(instr_get_opcode(instr));
    address = opnd_compute_address(target, state);
    for (unsigned i = 0; i < size / element; i++, address += element) {
        if (mask >> i & 1) {
            shadow_fill((uintptr_t)address, element, tags);
            note_stored_range(thread, at, (uintptr_t)address, element);
        }
    }
}
