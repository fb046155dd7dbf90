// What the tracer of workloads wants to know of instructions and blocks, beyond `flow.c`.
#include "../leaks/capture.h"
#include "../leaks/steering.h"
#include "../observer.h"
#include "compile.h"
#include "settings.h"

enum { LARGEST_STEP = 1024, PUSH_IMMEDIATE = 0x68 };

// clang-format off
static const int logic[] = {
    OP_and, OP_or, OP_xor, OP_not, OP_andn, OP_pxor, OP_por, OP_pand, OP_pandn, OP_xorps, OP_orps,
    OP_andps, OP_andnps, OP_vpxor, OP_vpor, OP_vpand, OP_vpandn, OP_vxorps, 0};

static const int other_moves[] = {OP_movsx, OP_movsxd, OP_cwde, OP_leave, OP_movntdqa, OP_vlddqu, 0};
static const int scalar_moves[] = {OP_movss, OP_movsd, OP_vmovss, OP_vmovsd, 0};
static const int searches[] = {
    OP_pmovmskb, OP_vpmovmskb, OP_pcmpistri, OP_vpcmpistri, OP_kmovd, OP_kmovq, OP_kortestd,
    OP_kortestq, OP_ktestd, 0};
// clang-format on

static bool is_register(opnd_t opnd, reg_id_t reg) {
    return opnd_is_reg(opnd) && opnd_get_reg(opnd) == reg;
}

static bool sets_stack_pointer(instr_t *instr) {
    int opcode = instr_get_opcode(instr);
    return instr_num_dsts(instr) && is_register(instr_get_dst(instr, 0), DR_REG_RSP) &&
           opcode != OP_push && opcode != OP_push_imm && !instr_is_cti(instr);
}

// The next block's record then says how far down the stack reaches.
bool observer_ends_block(instr_t *instr) {
    if (settings.checks_leaks)
        return capture_is_too_wide(instr);
    if (!sets_stack_pointer(instr) || instr_get_opcode(instr) == OP_leave)
        return false;
    opnd_t step = instr_get_src(instr, 0);
    return !opnd_is_immed_int(step) || opnd_get_immed_int(step) > LARGEST_STEP ||
           opnd_get_immed_int(step) < -LARGEST_STEP;
}

static bool moves_saved_register(instr_t *instr) {
    int opcode = instr_get_opcode(instr);
    if (opcode != OP_push && opcode != OP_pop)
        return opcode == OP_leave;
    opnd_t moved = opcode == OP_push ? instr_get_src(instr, 0) : instr_get_dst(instr, 0);
    reg_id_t reg = opnd_is_reg(moved) ? opnd_get_reg(moved) : DR_REG_NULL;
    return reg == DR_REG_RBX || reg == DR_REG_RBP || (reg >= DR_REG_R12 && reg <= DR_REG_R15);
}

static void take_half(struct operand *operand, bool upper) {
    operand->size = operand->cleared = 8;
    if (operand->record == IN_REGISTER && upper)
        operand->tags += 8;
}

// Compilers copy and pair up 8-byte fields with these, and one field must not tag the other.
static bool refine_half_move(int opcode, struct flow *flow) {
    bool is_high = opcode == OP_movhps || opcode == OP_movhpd;
    bool pairs = opcode == OP_punpcklqdq || opcode == OP_movlhps || opcode == OP_unpcklpd;
    if (!is_high && !pairs && opcode != OP_movhlps && opcode != OP_movlps && opcode != OP_movlpd)
        return false;
    flow->input_count = 1;
    take_half(&flow->inputs[0], is_high || opcode == OP_movhlps);
    take_half(&flow->outputs[0], is_high || pairs);
    return true;
}

static void record_arguments(struct flow *flow, opnd_t *recorded, unsigned count) {
    static const reg_id_t arguments[] = {DR_REG_RDI, DR_REG_RSI, DR_REG_RDX};
    for (unsigned i = 0; i < count; i++)
        recorded[flow->recorded++] = OPND_CREATE_MEMPTR(arguments[i], 0);
}

static void refine_branch(instr_t *instr, struct flow *flow, opnd_t *recorded) {
    if (flow->kind == FLOW_RETURN) {
        recorded[flow->recorded++] = OPND_CREATE_MEMPTR(DR_REG_RAX, 0);
    } else if (jumps_through_slot(instr)) {
        record_arguments(flow, recorded, 2);
    } else if (flow->kind == FLOW_CALL) {
        record_arguments(flow, recorded, WATCHED_ARGUMENTS);
        if (!opnd_is_memory_reference(instr_get_target(instr)))
            return;
        recorded[flow->recorded++] = instr_get_target(instr);
        flow->inputs[flow->input_count++] = (struct operand){
            .record = RECORDED_TARGET, .size = 8, .tags = NO_TAGS, .index = NO_TAGS};
    }
}

void observer_refine(instr_t *instr, struct flow *flow, opnd_t recorded[MOST_RECORDED]) {
    int opcode = instr_get_opcode(instr);
    if (settings.checks_leaks)
        return;
    if (instr_is_cti(instr)) {
        refine_branch(instr, flow, recorded);
        return;
    }
    if (flow->kind > FLOW_MIX)
        return;
    if ((opcode >= OP_cmovo && opcode <= OP_cmovnle) || flow_is_one_of(opcode, other_moves) ||
        (flow_is_one_of(opcode, scalar_moves) && flow->input_count == 1) ||
        refine_half_move(opcode, flow))
        flow->kind = FLOW_COPY;
    if (flow->kind == FLOW_COPY && !flow_is_one_of(opcode, logic))
        flow->traits |= TRAIT_MOVES;
    if (moves_saved_register(instr))
        flow->traits |= TRAIT_SAVES_REGISTER;
    if (flow->recorded == 1 && opnd_is_near_base_disp(recorded[0])) {
        reg_id_t base = opnd_get_base(recorded[0]);
        if (base == DR_REG_RSP || (base == DR_REG_RBP && opnd_get_disp(recorded[0]) < 0))
            flow->traits |= TRAIT_MAY_BE_LOCAL;
    }
}

// An entry of a PLT, or one of the two steps from there to the lazy binder.
static bool looks_like_stub(instrlist_t *code) {
    static const uint8_t endbr64[] = {0xf3, 0x0f, 0x1e, 0xfa};
    instr_t *first = instrlist_first(code);
    instr_t *last = instrlist_last(code);
    if (first != last && !__builtin_memcmp(instr_get_app_pc(first), endbr64, sizeof endbr64))
        first = instr_get_next(first);
    if (first == last)
        return jumps_through_slot(last);
    if (instr_get_next(first) != last)
        return false;
    if (*instr_get_app_pc(first) == PUSH_IMMEDIATE)
        return instr_is_ubr(last);
    return instr_get_opcode(first) == OP_push && opnd_is_rel_addr(instr_get_src(first, 0)) &&
           jumps_through_slot(last);
}

static void describe_ending(struct code *code, instr_t *last) {
    if (instr_is_call(last))
        code->ending = ENDS_IN_CALL;
    else if (instr_is_return(last))
        code->ending = ENDS_IN_RETURN;
    else if (instr_is_mbr(last))
        code->ending = jumps_through_slot(last) ? ENDS_IN_SLOT_JUMP : ENDS_IN_JUMP;
    code->is_direct_call = instr_is_call_direct(last);
    if (instr_is_mbr(last) && !instr_is_return(last) && opnd_is_rel_addr(instr_get_target(last))) {
        unsigned image = code->last->image;
        uintptr_t slot = (uintptr_t)opnd_get_addr(instr_get_target(last));
        code->picks = spans_hold(settings.images[image].picked, slot - config.images[image].bias) ||
                      (code->is_stub && settings.images[image].is_static);
    }
}

static bool stores_far(const struct flow *flow) {
    for (unsigned i = 0; flow->kind <= FLOW_MIX && i < flow->output_count; i++)
        if (flow->outputs[i].record != IN_REGISTER)
            return !(flow->traits & TRAIT_MAY_BE_LOCAL);
    return false;
}

static void add_taken(struct code *code, const bool *is_known, uint16_t tags, uint8_t size) {
    if (tags != NO_TAGS && !is_known[tags / 8] && code->taken_count < MOST_TAKEN)
        code->taken[code->taken_count++] = (struct operand){.tags = tags, .size = size};
}

// Compilers push any register to align the stack, and merge a scalar into any vector.
static bool is_leftover(const struct flow *flow, const struct operand *input) {
    return flow->at->is_push ||
           (input->tags >= VECTOR_TAGS && input->tags == flow->outputs[0].tags);
}

// A comparison keeps nothing, and a gate can hide the registers that a callee would only save.
static void list_taken(struct code *code) {
    bool is_known[REGISTER_TAGS / 8] = {0};
    const struct flow *end = code->block->flows + code->block->flow_count;
    for (const struct flow *flow = code->block->flows; flow < end; flow++) {
        if (flow->kind > FLOW_MIX || !flow->output_count || flow->traits & TRAIT_SAVES_REGISTER)
            continue;
        for (const struct operand *in = flow->inputs; in < flow->inputs + flow->input_count; in++) {
            bool is_register = in->record == IN_REGISTER;
            if (is_register && is_leftover(flow, in))
                continue;
            add_taken(code, is_known, in->tags, is_register ? in->size : 8);
            is_known[in->tags / 8] = true;
            if (!is_register)
                add_taken(code, is_known, in->index, 8);
        }
        for (unsigned i = 0; i < flow->output_count; i++)
            is_known[flow->outputs[i].tags / 8] |= flow->outputs[i].record == IN_REGISTER;
    }
}

void *observer_block(struct block *block, instrlist_t *instructions) {
    static struct visit none = {.key = UINT64_MAX};
    struct code *code = store_take(sizeof *code);
    *code = (struct code){.visit = &none,
                          .block = block,
                          .record_size = block->record_size,
                          .access_count = block->access_count,
                          .first = block->instructions[0],
                          .last = block->instructions[block->instruction_count - 1]};
    if (settings.checks_leaks)
        return code;
    const struct span *stubs = settings.images[code->first->image].stubs;
    code->is_stub = stubs ? spans_hold(stubs, code->first->offset) : looks_like_stub(instructions);
    describe_ending(code, instrlist_last(instructions));
    for (instr_t *instr = instrlist_first(instructions); instr; instr = instr_get_next(instr)) {
        int opcode = instr_get_opcode(instr);
        code->searches |= flow_is_one_of(opcode, searches);
        code->raises_stack |= opcode == OP_pop || sets_stack_pointer(instr);
    }
    for (unsigned i = 0; i < block->flow_count; i++) {
        code->far_stores += stores_far(&block->flows[i]);
        code->last_recorded = block->flows[i].recorded;
    }
    if (code->first->role == ROLE_PROGRAM)
        list_taken(code);
    code->replay = compile_flows(code, block->flow_count, 0);
    return code;
}

void observer_instrument(void *context, instrlist_t *instructions, void *observed) {
    struct code *code = observed;
    if (!settings.checks_leaks)
        return;
    code->details = store_take(code->block->flow_count * sizeof *code->details);
    steering_prepare(code);
    capture_block(context, instructions, code->block, code->details);
}
