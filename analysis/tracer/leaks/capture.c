// Like `instrument.c`, this leaves the flags alone. Memory is read only after the program has
// written there, so the added code never faults.
#include "capture.h"

#include "../instrument.h"
#include "../workload/task.h"

enum { SCRATCH = 3, GENERATOR_END = 0x280, RED_ZONE = 128 };

// Code that is put before or after one instruction.
struct snippet {
    void *context;
    instrlist_t *code;
    instr_t *before;
    reg_id_t scratch[SCRATCH];
    unsigned borrowed;
    int used; // Bytes of the buffer, whose next is at `scratch[0]`.
};

#define EMIT(at, name, ...)                                                                        \
    instrlist_meta_preinsert((at)->code, (at)->before,                                             \
                             INSTR_CREATE_##name((at)->context, __VA_ARGS__))
#define SCRATCH_REGISTER(at, index) opnd_create_reg((at)->scratch[index])

static opnd_t saved_slot(unsigned index) {
    return instrument_slot(offsetof(struct slots, borrowed) + sizeof(uint64_t) * index);
}

static void open_snippet(struct snippet *at, unsigned borrowed) {
    at->borrowed = borrowed;
    at->used = 0;
    for (unsigned i = 0; i < borrowed; i++)
        EMIT(at, mov_st, saved_slot(i), SCRATCH_REGISTER(at, i));
    EMIT(at, mov_ld, SCRATCH_REGISTER(at, 0), SLOT(next_value));
}

static opnd_t take(struct snippet *at, unsigned size) {
    at->used += (int)size;
    return opnd_create_base_disp(at->scratch[0], DR_REG_NULL, 0, at->used - (int)size,
                                 opnd_size_from_bytes(size));
}

static void close_snippet(struct snippet *at) {
    EMIT(at, lea, SCRATCH_REGISTER(at, 0), OPND_CREATE_MEM_lea(at->scratch[0], 0, 0, at->used));
    EMIT(at, mov_st, SLOT(next_value), SCRATCH_REGISTER(at, 0));
    for (unsigned i = 0; i < at->borrowed; i++)
        EMIT(at, mov_ld, SCRATCH_REGISTER(at, i), saved_slot(i));
}

static unsigned capture_condition(struct snippet at) {
    int opcode = OP_seto + instr_get_opcode(at.before) - OP_cmovo;
    open_snippet(&at, 1);
    EMIT(&at, setcc, opcode, take(&at, 1));
    close_snippet(&at);
    return 1;
}

static unsigned capture_registers(struct snippet at, const struct shape *shape) {
    if (shape->kind == SHAPE_SELECT)
        return capture_condition(at);
    unsigned size = 0;
    for (const struct term *term = shape->terms; term < shape->terms + MOST_TERMS; term++)
        size += term_captured_size(term);
    if (!size)
        return 0;
    for (at.scratch[0] = DR_REG_R8; instr_uses_reg(at.before, at.scratch[0]);)
        at.scratch[0]++;
    open_snippet(&at, 1);
    for (const struct term *term = shape->terms; term < shape->terms + MOST_TERMS; term++) {
        if (term_captured_size(term) == 8)
            EMIT(&at, mov_st, take(&at, 8), opnd_create_reg(reg_to_pointer_sized(term->reg)));
        else if (term_captured_size(term))
            EMIT(&at, vmovdqu, take(&at, term_captured_size(term)), opnd_create_reg(term->reg));
    }
    close_snippet(&at);
    return size;
}

static void capture_stored_block(struct snippet *at, int words_from_end, int offset) {
    reg_id_t address = at->scratch[1];
    opnd_t reg = opnd_create_reg(address);
    EMIT(at, mov_ld, reg, SLOT(next_record));
    EMIT(at, mov_ld, reg, OPND_CREATE_MEMPTR(address, -8 * words_from_end));
    if (offset)
        EMIT(at, lea, reg, OPND_CREATE_MEM_lea(address, DR_REG_NULL, 0, offset));
    // The low four bits go to the top, and a product by 16 drops them.
    EMIT(at, rorx, reg, reg, OPND_CREATE_INT8(4));
    EMIT(at, lea, reg, OPND_CREATE_MEM_lea(DR_REG_NULL, address, 8, 0));
    for (int half = 0; half < BLOCK_SIZE; half += 8) {
        EMIT(at, mov_ld, SCRATCH_REGISTER(at, 2),
             opnd_create_base_disp(address, address, 1, half, OPSZ_8));
        EMIT(at, mov_st, take(at, 8), SCRATCH_REGISTER(at, 2));
    }
}

// The blocks of every sixteenth byte, and of the last.
static unsigned capture_store(struct snippet at, int size, int words_from_end) {
    at.before = instr_get_next(at.before);
    open_snippet(&at, SCRATCH);
    for (int offset = 0; offset < size; offset += BLOCK_SIZE)
        capture_stored_block(&at, words_from_end, offset);
    if (size % BLOCK_SIZE != 1)
        capture_stored_block(&at, words_from_end, size - 1);
    close_snippet(&at);
    return at.used / BLOCK_SIZE;
}

bool capture_is_too_wide(instr_t *instr) {
    if (!instr_writes_memory(instr) || instr_is_cti(instr))
        return false;
    uint size = instr_memory_reference_size(instr);
    return instr_is_string_op(instr) || instr_is_rep_string_op(instr) || flow_is_scattered(instr) ||
           !size || size > VECTOR_SIZE || (size > 8 && instr_is_predicated(instr));
}

static bool uses_generator(instr_t *instr) {
    opnd_t target = instr_num_dsts(instr) ? instr_get_dst(instr, 0) : opnd_create_null();
    return opnd_is_far_base_disp(target) && opnd_get_segment(target) == DR_SEG_FS &&
           opnd_get_disp(target) >= MASK_PAD_16 && opnd_get_disp(target) < GENERATOR_END;
}

static bool is_spill(instr_t *instr) {
    opnd_t target = instr_num_dsts(instr) ? instr_get_dst(instr, 0) : opnd_create_null();
    return opnd_is_base_disp(target) && opnd_get_base(target) == DR_REG_RSP &&
           opnd_get_index(target) == DR_REG_NULL &&
           opnd_get_disp(target) >= MASK_DISTANCE - MASK_SPILL_DEPTH &&
           opnd_get_disp(target) < MASK_DISTANCE - RED_ZONE;
}

static void capture_flow(struct snippet at, struct flow *flow, struct detail *detail,
                         int words_from_end) {
    detail->shape = shape_of(at.context, at.before, flow);
    detail->is_generator = uses_generator(at.before);
    notes[flow->at->id].is_spill = is_spill(at.before);
    detail->is_judged_later = capture_is_too_wide(at.before);
    if (detail->shape)
        detail->captured_size = capture_registers(at, detail->shape);
    for (unsigned i = 0; flow->kind <= FLOW_MIX && i < flow->output_count; i++) {
        const struct operand *output = &flow->outputs[i];
        if (output->record != IN_REGISTER && !detail->is_judged_later && !detail->stored_blocks)
            detail->stored_blocks =
                capture_store(at, output->size, words_from_end - output->record);
    }
}

void capture_block(void *context, instrlist_t *code, struct block *block, struct detail *details) {
    struct snippet at = {context, code, .scratch = {DR_REG_R8, DR_REG_R9, DR_REG_R10}};
    instr_t *last = instrlist_last_app(code);
    unsigned next = 0, index = 0;
    int words_left = (int)block->record_size - RECORD_HEADER;
    for (at.before = instrlist_first_app(code); at.before && next < block->flow_count;
         at.before = instr_get_next_app(at.before)) {
        struct flow *flow = &block->flows[next];
        if (flow->at != block->instructions[index++])
            continue;
        capture_flow(at, flow, &details[next++], words_left);
        words_left -= flow->recorded;
    }
    at.before = NULL;
    if (capture_is_too_wide(last))
        EMIT(&at, mov_st, SLOT(blocks_left), OPND_CREATE_INT32(1));
}
