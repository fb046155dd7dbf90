// Calling into the tracer costs more than following the tags does. So a block only appends its
// identity and its addresses to a buffer, which is replayed when it is full or when order matters:
// at hooks, system calls, signals and the atomic instructions by which threads hand data over.
// The inserted code uses mov, lea and jrcxz alone, and so never has to save the flags.
#include "instrument.h"

#include "observer.h"
#include "store.h"

#include <limits.h>
#include <string.h>

struct block *instrument_blocks;
struct instruction *instrument_instructions;
uint32_t instrument_instruction_count = 1;

static reg_id_t slot_segment;
static uint slot_offset;
static struct map instruction_ids;

#define RAX opnd_create_reg(DR_REG_RAX)
#define RCX opnd_create_reg(DR_REG_RCX)

// A place to insert code.
struct cursor {
    void *context;
    instrlist_t *code;
    instr_t *before;
};

#define EMIT(at, name, ...)                                                                        \
    instrlist_meta_preinsert((at).code, (at).before, INSTR_CREATE_##name((at).context, __VA_ARGS__))

void instrument_start(void) {
    if (!dr_raw_tls_calloc(&slot_segment, &slot_offset, sizeof(struct slots) / 8, 0))
        fail("no thread-local slots are left");
    instrument_instructions = store_reserve(MOST_INSTRUCTIONS * sizeof *instrument_instructions);
}

struct slots *instrument_thread_slots(void) {
    return (struct slots *)((char *)dr_get_dr_segment_base(slot_segment) + slot_offset);
}

opnd_t instrument_slot(size_t offset) {
    return opnd_create_far_base_disp(slot_segment, DR_REG_NULL, DR_REG_NULL, 0,
                                     (int)(slot_offset + offset), OPSZ_8);
}

static struct instruction *intern_instruction(void *context, instr_t *instr) {
    uintptr_t address = (uintptr_t)instr_get_app_pc(instr);
    unsigned image = config_image_at(address);
    uint64_t offset = address - config.images[image].bias;
    uint64_t *id = map_at(&instruction_ids, (uint64_t)image << 48 | offset);
    if (!*id) {
        if (instrument_instruction_count == MOST_INSTRUCTIONS)
            fail("the program has too many instructions");
        *id = instrument_instruction_count++;
        instrument_instructions[*id] =
            (struct instruction){.offset = offset,
                                 .id = *id,
                                 .image = image,
                                 .length = decode_sizeof(context, (byte *)address, NULL, NULL),
                                 .role = config.images[image].role,
                                 .in_wrapper = config_is_wrapper(image, offset),
                                 .is_push = instr_get_opcode(instr) == OP_push,
                                 .starts_function = config_is_function(image, offset)};
    }
    return &instrument_instructions[*id];
}

static opnd_t sum(reg_id_t base, reg_id_t index, int displacement) {
    return opnd_create_base_disp(base, index, index != DR_REG_NULL, displacement, OPSZ_lea);
}

// Skips what is inserted up to the returned label, unless rcx is zero.
static instr_t *when_rcx_is_zero(struct cursor at) {
    instr_t *zero = INSTR_CREATE_label(at.context);
    instr_t *end = INSTR_CREATE_label(at.context);
    EMIT(at, jecxz, opnd_create_instr(zero));
    EMIT(at, jmp, opnd_create_instr(end));
    instrlist_meta_preinsert(at.code, at.before, zero);
    return end;
}

static void open_record(struct cursor at, struct block *block, uintptr_t name) {
    EMIT(at, mov_st, SLOT(saved_rcx), RCX);
    EMIT(at, mov_ld, RCX, SLOT(blocks_left));
    EMIT(at, lea, RCX, sum(DR_REG_RCX, DR_REG_NULL, -1));
    EMIT(at, mov_st, SLOT(blocks_left), RCX);
    instr_t *end = when_rcx_is_zero(at);
    dr_insert_clean_call(at.context, at.code, at.before, (void *)on_buffer_full, false, 0);
    instrlist_meta_preinsert(at.code, at.before, end);
    EMIT(at, mov_ld, RCX, SLOT(next_record));
    EMIT(at, mov_st, OPND_CREATE_MEM32(DR_REG_RCX, 0), OPND_CREATE_INT32((int)name));
    EMIT(at, mov_st, OPND_CREATE_MEM32(DR_REG_RCX, 4), OPND_CREATE_INT32((int)(name >> 32)));
    EMIT(at, mov_st, OPND_CREATE_MEMPTR(DR_REG_RCX, 8), opnd_create_reg(DR_REG_RSP));
    EMIT(at, lea, RCX, sum(DR_REG_RCX, DR_REG_NULL, (int)(8 * block->record_size)));
    EMIT(at, mov_st, SLOT(next_record), RCX);
    EMIT(at, mov_ld, RCX, SLOT(saved_rcx));
}

// A register that recording borrows. Saving it anew each time would make every access wait for the
// last one's reload, so it is saved only after the program has changed it.
struct scratch {
    reg_id_t reg;
    opnd_t slot;
    bool is_saved;
};

// Takes the two that the block writes least.
static void choose_scratch(instrlist_t *code, struct scratch scratch[2]) {
    unsigned writes[DR_NUM_GPR_REGS] = {[DR_REG_RSP - DR_REG_RAX] = UINT_MAX / 2};
    for (instr_t *instr = instrlist_first(code); instr; instr = instr_get_next(instr))
        for (int i = 0; i < instr_num_dsts(instr); i++) {
            opnd_t output = instr_get_dst(instr, i);
            if (opnd_is_reg(output) && reg_is_gpr(opnd_get_reg(output)))
                writes[reg_to_pointer_sized(opnd_get_reg(output)) - DR_REG_RAX]++;
        }
    for (int i = 0; i < 2; i++) {
        unsigned least = 0;
        for (unsigned reg = 1; reg < DR_NUM_GPR_REGS; reg++)
            least = writes[reg] <= writes[least] ? reg : least;
        writes[least] = UINT_MAX;
        scratch[i] = (struct scratch){.reg = DR_REG_RAX + least,
                                      .slot = i ? SLOT(scratch[1]) : SLOT(scratch[0])};
    }
}

static opnd_t borrow(struct cursor at, struct scratch *scratch) {
    if (!scratch->is_saved)
        EMIT(at, mov_st, scratch->slot, opnd_create_reg(scratch->reg));
    scratch->is_saved = true;
    return opnd_create_reg(scratch->reg);
}

static void give_back(struct cursor at, const struct scratch *scratch) {
    EMIT(at, mov_ld, opnd_create_reg(scratch->reg), scratch->slot);
}

static void record_register(struct cursor at, struct scratch scratch[2], reg_id_t reg,
                            int words_from_end) {
    struct scratch *end = &scratch[reg == scratch[0].reg];
    opnd_t pointer = borrow(at, end);
    EMIT(at, mov_ld, pointer, SLOT(next_record));
    EMIT(at, mov_st, OPND_CREATE_MEMPTR(end->reg, -8 * words_from_end), opnd_create_reg(reg));
    give_back(at, end);
}

static void record_address(struct cursor at, struct scratch scratch[2], opnd_t memory,
                           int words_from_end) {
    if (opnd_is_near_base_disp(memory) && reg_is_64bit(opnd_get_base(memory)) &&
        opnd_get_index(memory) == DR_REG_NULL && !opnd_get_disp(memory)) {
        record_register(at, scratch, opnd_get_base(memory), words_from_end);
        return;
    }
    opnd_t address = borrow(at, &scratch[0]);
    if (opnd_is_base_disp(memory)) {
        EMIT(at, lea, address,
             opnd_create_base_disp(opnd_get_base(memory), opnd_get_index(memory),
                                   opnd_get_scale(memory), opnd_get_disp(memory), OPSZ_lea));
    } else {
        EMIT(at, mov_imm, address, OPND_CREATE_INTPTR(opnd_get_addr(memory)));
    }
    reg_id_t segment = opnd_get_segment(memory);
    if (segment == DR_SEG_FS || segment == DR_SEG_GS) {
        borrow(at, &scratch[1]);
        dr_insert_get_seg_base(at.context, at.code, at.before, segment, scratch[1].reg);
        EMIT(at, lea, address, sum(scratch[0].reg, scratch[1].reg, 0));
    }
    record_register(at, scratch, scratch[0].reg, words_from_end);
    give_back(at, &scratch[0]);
}

// Forgets the saved values that the program's instructions from `first` up to `end` change.
static void pass_instructions(struct scratch scratch[2], instr_t *first, const instr_t *end) {
    for (instr_t *instr = first; instr != end; instr = instr_get_next(instr))
        for (int i = 0; i < 2 && instr_is_app(instr); i++)
            scratch[i].is_saved &=
                !instr_writes_to_reg(instr, scratch[i].reg, DR_QUERY_INCLUDE_ALL);
}

static void watch_return(struct cursor at) {
    EMIT(at, mov_st, SLOT(saved_rcx), RCX);
    EMIT(at, mov_ld, RCX, SLOT(minus_watched_slot));
    EMIT(at, lea, RCX, sum(DR_REG_RSP, DR_REG_RCX, 0));
    instr_t *end = when_rcx_is_zero(at);
    dr_insert_clean_call(at.context, at.code, at.before, (void *)on_watched_return, false, 2,
                         opnd_create_reg(DR_REG_RSP), RAX);
    instrlist_meta_preinsert(at.code, at.before, end);
    EMIT(at, mov_ld, RCX, SLOT(saved_rcx));
}

static bool is_atomic(instr_t *instr) {
    return instr_get_prefix_flag(instr, PREFIX_LOCK) ||
           (instr_get_opcode(instr) == OP_xchg && instr_writes_memory(instr));
}

// The buffer can be replayed only between blocks, so whatever needs that starts a new one.
static unsigned cut_block(void *context, instrlist_t *code) {
    unsigned count = 0;
    instr_t *instr = instrlist_first(code);
    for (; instr && count < BLOCK_INSTRUCTIONS; instr = instr_get_next(instr), count++)
        if (count && (is_atomic(instr) || flow_is_scattered(instr) ||
                      observer_ends_block(instr_get_prev(instr))))
            break;
    while (instr) {
        instr_t *next = instr_get_next(instr);
        instrlist_remove(code, instr);
        instr_destroy(context, instr);
        instr = next;
    }
    return count;
}

static void call_before_block(struct cursor at, struct instruction *first) {
    opnd_t argument = OPND_CREATE_INTPTR(first);
    if (config_has_hook(first->image, first->offset))
        dr_insert_clean_call(at.context, at.code, at.before, (void *)on_hooked_entry, false, 1,
                             argument);
    if (flow_is_scattered(at.before))
        dr_insert_clean_call(at.context, at.code, at.before, (void *)on_scattered_access, false, 1,
                             argument);
    else if (is_atomic(at.before))
        dr_insert_clean_call(at.context, at.code, at.before, (void *)on_buffer_full, false, 0);
}

// Most flags are written again before anything reads them.
static void drop_dead_flags(struct block *block) {
    uint32_t live = UINT32_MAX;
    for (struct flow *flow = block->flows + block->flow_count; flow-- > block->flows;) {
        uint32_t written = flow->flags_written;
        flow->flags_written &= live;
        live = (live & ~written) | flow->flags_read;
    }
}

static void describe_ending(struct block *block, instr_t *last) {
    if (instr_is_cbr(last))
        block->branch_flags =
            flow_flags_read(last, block->instructions[block->instruction_count - 1]);
    block->leaves_function = instr_is_call(last) || instr_is_mbr(last);
    block->is_thunk = block->instruction_count <= 2 && jumps_through_slot(last);
}

void instrument_block(void *context, instrlist_t *code) {
    static opnd_t recorded[BLOCK_INSTRUCTIONS][MOST_RECORDED];
    static instr_t *flow_sources[BLOCK_INSTRUCTIONS];

    unsigned count = cut_block(context, code);
    if (!count)
        return;
    struct block *block = store_take(sizeof *block + count * sizeof *block->flows);
    *block = (struct block){.record_size = RECORD_HEADER,
                            .instructions = store_take(count * sizeof(struct instruction *)),
                            .next = instrument_blocks};
    instrument_blocks = block;
    for (instr_t *instr = instrlist_first(code); instr; instr = instr_get_next(instr)) {
        struct flow *flow = &block->flows[block->flow_count];
        *flow = (struct flow){.at = intern_instruction(context, instr)};
        block->instructions[block->instruction_count++] = flow->at;
        if (flow_describe(instr, flow, recorded[block->flow_count])) {
            observer_refine(instr, flow, recorded[block->flow_count]);
            flow_sources[block->flow_count++] = instr;
            block->record_size += flow->recorded;
            block->access_count += flow->recorded != 0;
        }
    }
    block->instructions[0]->starts_block = true;
    drop_dead_flags(block);
    describe_ending(block, instrlist_last(code));

    struct scratch scratch[2];
    choose_scratch(code, scratch);
    struct cursor at = {context, code, instrlist_first(code)};
    // The observer must see only the program's instructions.
    void *observed = observer_block(block, code);
    call_before_block(at, block->instructions[0]);
    open_record(at, block, (uintptr_t)observed);
    int words_left = (int)block->record_size - RECORD_HEADER;
    for (unsigned i = 0; i < block->flow_count; i++) {
        pass_instructions(scratch, at.before, flow_sources[i]);
        at.before = flow_sources[i];
        for (unsigned j = 0; j < block->flows[i].recorded; j++)
            record_address(at, scratch, recorded[i][j], words_left--);
        if (block->flows[i].kind == FLOW_RETURN)
            watch_return(at);
    }
    observer_instrument(context, code, observed);
}
