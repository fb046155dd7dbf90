#include "special.h"

#include "observer.h"
#include "shadow.h"
#include "words.h"

#include <string.h>
#include <sys/ucontext.h>

static void run_range(struct thread *thread, const struct flow *flow, const uint64_t *addresses) {
    unsigned element = flow->outputs[0].size;
    size_t size = addresses[2] * element;
    if (size && flow->kind == FLOW_COPY_RANGE)
        observer_copy(thread, flow->at, addresses[0], addresses[1], size);
    else if (size)
        observer_fill(thread, flow->at, addresses[0], size,
                      fold(low_bytes(*(word *)&thread->registers[GPR(RAX)], element)));
}

static uint8_t *vector_tags(struct thread *thread, size_t index) {
    return &thread->registers[VECTOR_TAGS + VECTOR_SIZE * index];
}

// The compacted layout. The standard one puts the last two parts further on, inside the area.
static const struct part {
    unsigned offset, first_register, first_byte, size;
} parts[] = {{160, 0, 0, 16}, {576, 0, 16, 16}, {896, 0, 32, 32}, {1408, 16, 0, 64}};

static const struct part *last_part(bool extended) {
    return &parts[!extended ? 0 : proc_avx512_enabled() ? 3 : proc_avx_enabled()];
}

size_t special_saved_size(const struct flow *flow) {
    return last_part(flow->wide)->offset + 16 * last_part(flow->wide)->size;
}

static void move_vectors(struct thread *thread, uintptr_t area, bool extended, bool saving) {
    for (const struct part *part = parts; part <= last_part(extended); part++) {
        for (size_t i = 0; i < 16; i++) {
            uint8_t *saved = shadow_tags(area + part->offset + i * part->size);
            uint8_t *live = vector_tags(thread, part->first_register + i) + part->first_byte;
            memcpy(saving ? saved : live, saving ? live : saved, part->size);
        }
    }
}

void special_run(struct thread *thread, const struct flow *flow, const uint64_t *addresses) {
    if (flow->kind == FLOW_COPY_RANGE || flow->kind == FLOW_FILL_RANGE) {
        run_range(thread, flow, addresses);
    } else if (flow->kind == FLOW_SAVE_VECTORS || flow->kind == FLOW_RESTORE_VECTORS) {
        move_vectors(thread, addresses[0], flow->wide, flow->kind == FLOW_SAVE_VECTORS);
        observer_saved_vectors(thread, flow, addresses[0]);
    } else {
        size_t kept = flow->kind == FLOW_CLEAR_UPPER ? 16 : 0;
        for (size_t i = 0; i < 16; i++)
            for (size_t byte = kept; byte < VECTOR_SIZE; byte += 8)
                *(word *)(vector_tags(thread, i) + byte) = 0;
    }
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
        observer_load(thread, at, (uintptr_t)address, size);
        tags |= shadow_union((uintptr_t)address, size);
        uint8_t index = register_union(thread, opnd_get_index(source));
        tags |= (index & PICKING_TAGS ? TAG_STEERED : 0) |
                (config_image_at((uintptr_t)address) ? index & DIRECT_TAGS : 0);
    }
    at->loaded |= tags & DIRECT_TAGS;
    memset(&thread->registers[flow_register_tags(target)], tags | register_union(thread, target),
           opnd_size_in_bytes(reg_get_size(target)));
}

void special_scattered(struct thread *thread, struct instruction *at, instr_t *instr,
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
            observer_fill(thread, at, (uintptr_t)address, size, tags);
        }
        return;
    }
    uint64_t mask = state->opmask[opnd_get_reg(instr_get_src(instr, 0)) - DR_REG_K0];
    unsigned element = masked_element_size(instr_get_opcode(instr));
    address = opnd_compute_address(target, state);
    for (unsigned i = 0; i < size / element; i++, address += element) {
        if (mask >> i & 1) {
            observer_fill(thread, at, (uintptr_t)address, element, tags);
        }
    }
}

void special_signal_frame(struct thread *thread, uintptr_t address, bool saving) {
    // In the order of `gregs`, which starts at r8.
    static const unsigned saved[] = {GPR(R8),  GPR(R9),  GPR(R10), GPR(R11), GPR(R12),
                                     GPR(R13), GPR(R14), GPR(R15), GPR(RDI), GPR(RSI),
                                     GPR(RBP), GPR(RBX), GPR(RDX), GPR(RAX), GPR(RCX)};
    const mcontext_t *machine = &((const ucontext_t *)address)->uc_mcontext;
    for (size_t i = 0; i < sizeof saved / sizeof *saved; i++) {
        uint8_t *frame = shadow_tags((uintptr_t)&machine->gregs[i]);
        uint8_t *live = &thread->registers[saved[i]];
        memcpy(saving ? frame : live, saving ? live : frame, 8);
    }
    uintptr_t vectors = 0;
    if (dr_safe_read(&machine->fpregs, sizeof vectors, &vectors, NULL) && vectors)
        move_vectors(thread, vectors, true, saving);
}
