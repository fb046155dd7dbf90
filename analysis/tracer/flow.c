// Direct tags follow data. They do not follow flags, branches or masks of comparison results: those
// are how the length of a key becomes a size or a pointer, and would spread tags over the whole
// heap. What the C library compares is only ever the length of a string, so there nothing follows
// them.
#include "flow.h"

#include "store.h"

unsigned flow_register_tags(reg_id_t reg) {
    if (reg_is_gpr(reg)) {
        reg_id_t whole = reg_to_pointer_sized(reg);
        bool high_byte = reg >= DR_REG_AH && reg <= DR_REG_BH;
        return whole == DR_REG_RSP ? NO_TAGS : GPR_TAGS + 8 * (whole - DR_REG_RAX) + high_byte;
    }
    if (reg_is_strictly_xmm(reg))
        return VECTOR_TAGS + VECTOR_SIZE * (reg - DR_REG_START_XMM);
    if (reg_is_strictly_ymm(reg))
        return VECTOR_TAGS + VECTOR_SIZE * (reg - DR_REG_START_YMM);
    if (reg_is_strictly_zmm(reg))
        return VECTOR_TAGS + VECTOR_SIZE * (reg - DR_REG_START_ZMM);
    if (reg_is_mmx(reg))
        return MMX_TAGS + 8 * (reg - DR_REG_START_MMX);
    return reg_is_fp(reg) ? X87_TAGS : NO_TAGS;
}

// clang-format off
static const int low_moves[] = {OP_movd, OP_movq, OP_vmovd, OP_vmovq, 0};

static const int bytewise[] = {
    OP_mov_ld, OP_mov_st, OP_movzx, OP_movnti, OP_push, OP_pop, OP_xchg, OP_and, OP_or, OP_xor,
    OP_not, OP_andn, OP_movups, OP_movupd, OP_movaps, OP_movapd, OP_movdqu, OP_movdqa, OP_lddqu,
    OP_movntdq, OP_movntps, OP_vmovups, OP_vmovupd, OP_vmovaps, OP_vmovapd, OP_vmovdqu, OP_vmovdqa,
    OP_vmovntdq, OP_vmovdqu8, OP_vmovdqu16, OP_vmovdqu32, OP_vmovdqu64, OP_vmovdqa32, OP_vmovdqa64,
    OP_pxor, OP_por, OP_pand, OP_pandn, OP_xorps, OP_orps, OP_andps, OP_andnps, OP_vpxor, OP_vpor,
    OP_vpand, OP_vpandn, OP_vxorps, 0};

// With the same register as both inputs, the result is a constant.
static const int self_cancelling[] = {
    OP_xor, OP_sub, OP_sbb, OP_pxor, OP_xorps, OP_xorpd, OP_pandn, OP_psubb, OP_psubd, OP_psubq,
    OP_pcmpeqb, OP_pcmpeqw, OP_pcmpeqd, OP_pcmpeqq, OP_vpxor, OP_vpxord, OP_vpxorq, OP_vxorps,
    OP_vxorpd, OP_vpcmpeqb, OP_vpcmpeqd, OP_vpcmpeqq, OP_vpsubb, OP_vpsubd, OP_vpsubq,
    OP_vpandn, 0};

static const int comparisons[] = {
    OP_pmovmskb, OP_vpmovmskb, OP_pcmpistri, OP_pcmpestri, OP_vpcmpistri, OP_vpcmpestri, 0};

static const int untagged_results[] = {OP_cpuid, OP_xgetbv, OP_rdpkru, 0};

static const int vector_saves[] = {
    OP_fxsave32, OP_fxsave64, OP_xsave32, OP_xsave64, OP_xsaveopt32, OP_xsaveopt64, OP_xsavec32,
    OP_xsavec64, 0};

static const int vector_restores[] = {OP_fxrstor32, OP_fxrstor64, OP_xrstor32, OP_xrstor64, 0};
// clang-format on

bool flow_is_one_of(int opcode, const int *list) {
    while (*list && *list != opcode)
        list++;
    return *list;
}

static bool is_masked(instr_t *instr) {
    if (!instr_num_srcs(instr) || !opnd_is_reg(instr_get_src(instr, 0)))
        return false;
    reg_id_t reg = opnd_get_reg(instr_get_src(instr, 0));
    return reg_is_opmask(reg) && reg != DR_REG_K0 && !instr_is_opmask(instr);
}

bool flow_is_scattered(instr_t *instr) {
    return instr_is_gather(instr) || instr_is_scatter(instr) ||
           (is_masked(instr) && instr_writes_memory(instr));
}

static bool is_chosen_mask(opnd_t opnd) {
    return opnd_is_reg(opnd) && reg_is_opmask(opnd_get_reg(opnd)) &&
           opnd_get_reg(opnd) != DR_REG_K0;
}

static uint32_t flag_bytes(unsigned read) {
    return (read & EFLAGS_READ_CF ? FLAG_CARRY : 0) | (read & EFLAGS_READ_OF ? FLAG_OVERFLOW : 0) |
           (read & (EFLAGS_READ_ZF | EFLAGS_READ_SF | EFLAGS_READ_PF) ? FLAG_OTHERS : 0);
}

uint32_t flow_flags_read(instr_t *instr, const struct instruction *at) {
    uint32_t flags = flag_bytes(instr_get_arith_flags(instr, DR_QUERY_INCLUDE_ALL));
    for (int i = 0; i < instr_num_srcs(instr); i++)
        flags |= is_chosen_mask(instr_get_src(instr, i)) ? FLAG_MASK : 0;
    return at->role == ROLE_SYSTEM ? 0 : flags;
}

static void describe_flags(instr_t *instr, struct flow *flow) {
    if (flow->at->role == ROLE_SYSTEM || instr_is_cti(instr))
        return;
    unsigned written = EFLAGS_WRITE_TO_READ(instr_get_arith_flags(instr, DR_QUERY_INCLUDE_ALL));
    flow->flags_read = flow_flags_read(instr, flow->at);
    flow->flags_written = flag_bytes(written);
    if (instr_num_dsts(instr) && is_chosen_mask(instr_get_dst(instr, 0)))
        flow->flags_written |= FLAG_MASK;
}

static uint8_t record(struct flow *flow, opnd_t *recorded, opnd_t opnd) {
    for (uint8_t i = 0; i < flow->recorded; i++)
        if (opnd_is_memory_reference(opnd) && opnd_same_address(recorded[i], opnd))
            return i;
    if (flow->recorded == MOST_RECORDED)
        fail("an instruction has more memory operands than the tracer can record");
    recorded[flow->recorded] = opnd;
    return flow->recorded++;
}

static uint8_t size_of(opnd_size_t size) {
    unsigned bytes = opnd_size_in_bytes(size);
    return bytes < VECTOR_SIZE ? bytes : VECTOR_SIZE;
}

static bool describe_operand(struct flow *flow, opnd_t *recorded, opnd_t opnd,
                             struct operand *operand) {
    if (opnd_is_reg(opnd)) {
        // DynamoRIO does not say which part of a vector register is meant, so all of it is.
        reg_id_t reg = opnd_get_reg(opnd);
        *operand = (struct operand){.record = IN_REGISTER, .tags = flow_register_tags(reg)};
        if (operand->tags == NO_TAGS)
            return false;
        operand->size = operand->cleared = size_of(reg_get_size(reg));
        return true;
    }
    if (!opnd_is_memory_reference(opnd))
        return false;
    bool has_registers = opnd_is_base_disp(opnd);
    *operand = (struct operand){
        .record = record(flow, recorded, opnd),
        .size = size_of(opnd_get_size(opnd)),
        .tags = has_registers ? flow_register_tags(opnd_get_base(opnd)) : NO_TAGS,
        .index = has_registers ? flow_register_tags(opnd_get_index(opnd)) : NO_TAGS};
    return true;
}

static void add_input(struct flow *flow, opnd_t *recorded, opnd_t opnd) {
    if (flow->input_count < MOST_INPUTS &&
        describe_operand(flow, recorded, opnd, &flow->inputs[flow->input_count]))
        flow->input_count++;
}

static void add_output(struct flow *flow, opnd_t *recorded, instr_t *instr, opnd_t opnd) {
    struct operand *output = &flow->outputs[flow->output_count];
    if (flow->output_count == MOST_OUTPUTS || !describe_operand(flow, recorded, opnd, output))
        return;
    flow->output_count++;
    if (!opnd_is_reg(opnd))
        return;
    if (output->size == 4)
        output->cleared = 8;
    if (output->tags >= VECTOR_TAGS && (instr_zeroes_ymmh(instr) || instr_zeroes_zmmh(instr)))
        output->cleared = VECTOR_SIZE;
}

// Conditional, masked and partial writes leave some of the old value in place.
static bool keeps_old_value(instr_t *instr, opnd_t output) {
    int opcode = instr_get_opcode(instr);
    if ((opcode >= OP_cmovo && opcode <= OP_cmovnle) || is_masked(instr))
        return true;
    if (opnd_is_reg(output) && reg_is_fp(opnd_get_reg(output)))
        return true;
    if (opnd_is_memory_reference(output))
        return instr_is_predicated(instr);
    bool is_scalar_load = (opcode == OP_movss || opcode == OP_movsd) && instr_reads_memory(instr);
    return opnd_is_reg_partial(output) && !is_scalar_load && !instr_zeroes_ymmh(instr) &&
           !flow_is_one_of(opcode, low_moves);
}

static void narrow_to_low_part(struct flow *flow, instr_t *instr) {
    int opcode = instr_get_opcode(instr);
    uint8_t size = opcode == OP_movq || opcode == OP_vmovq ? 8 : VECTOR_SIZE;
    for (unsigned i = 0; i < flow->output_count; i++)
        size = flow->outputs[i].size < size ? flow->outputs[i].size : size;
    for (unsigned i = 0; i < flow->input_count; i++)
        flow->inputs[i].size = flow->inputs[i].size < size ? flow->inputs[i].size : size;
}

static void describe_data_flow(instr_t *instr, struct flow *flow, opnd_t *recorded) {
    int opcode = instr_get_opcode(instr);
    flow->compares = flow_is_one_of(opcode, comparisons);
    describe_flags(instr, flow);
    for (int i = 0; i < instr_num_srcs(instr); i++) {
        opnd_t source = instr_get_src(instr, i);
        if (flow->compares && (!opnd_is_reg(source) || flow->at->role == ROLE_SYSTEM))
            continue;
        if (opcode == OP_lea && opnd_is_base_disp(source)) {
            add_input(flow, recorded, opnd_create_reg(opnd_get_base(source)));
            add_input(flow, recorded, opnd_create_reg(opnd_get_index(source)));
        } else if (opcode != OP_lea && !(opcode == OP_leave && opnd_is_reg(source)) &&
                   !flow_is_one_of(opcode, untagged_results)) {
            add_input(flow, recorded, source);
        }
    }
    if (flow_is_one_of(opcode, self_cancelling) && !instr_reads_memory(instr) &&
        flow->input_count == 2 && flow->inputs[0].tags == flow->inputs[1].tags)
        flow->input_count = 0;
    for (int i = 0; i < instr_num_dsts(instr); i++) {
        opnd_t output = instr_get_dst(instr, i);
        add_output(flow, recorded, instr, output);
        if (keeps_old_value(instr, output))
            add_input(flow, recorded, output);
    }
    bool is_low_move = flow_is_one_of(opcode, low_moves);
    if (is_low_move)
        narrow_to_low_part(flow, instr);
    flow->kind = is_low_move || flow_is_one_of(opcode, bytewise) ? FLOW_COPY : FLOW_MIX;
    for (unsigned i = 0; i < flow->input_count; i++)
        flow->wide |= flow->inputs[i].size > 8;
    for (unsigned i = 0; i < flow->output_count; i++)
        flow->wide |=
            flow->outputs[i].size > 8 || flow->outputs[i].size & (flow->outputs[i].size - 1);
}

static opnd_t memory_operand(instr_t *instr) {
    for (int i = 0; i < instr_num_dsts(instr); i++)
        if (opnd_is_memory_reference(instr_get_dst(instr, i)))
            return instr_get_dst(instr, i);
    for (int i = 0; i < instr_num_srcs(instr); i++)
        if (opnd_is_memory_reference(instr_get_src(instr, i)))
            return instr_get_src(instr, i);
    return opnd_create_null();
}

static void describe_range(instr_t *instr, struct flow *flow, opnd_t *recorded, bool repeats) {
    recorded[0] = OPND_CREATE_MEMPTR(DR_REG_RDI, 0);
    recorded[1] = OPND_CREATE_MEMPTR(DR_REG_RSI, 0);
    recorded[2] = repeats ? OPND_CREATE_MEMPTR(DR_REG_RCX, 0) : OPND_CREATE_MEMPTR(DR_REG_NULL, 1);
    flow->recorded = 3;
    flow->outputs[0].size = size_of(opnd_get_size(memory_operand(instr)));
}

bool flow_describe(instr_t *instr, struct flow *flow, opnd_t recorded[MOST_RECORDED]) {
    int opcode = instr_get_opcode(instr);
    if (instr_is_nop(instr) && !instr_is_mov(instr))
        return false;
    if (opcode == OP_nop_modrm || instr_is_prefetch(instr) || instr_is_syscall(instr) ||
        flow_is_scattered(instr))
        return false;
    if (instr_is_call(instr) || instr_is_return(instr)) {
        flow->kind = instr_is_call(instr) ? FLOW_CALL : FLOW_RETURN;
        record(flow, recorded, OPND_CREATE_MEMPTR(DR_REG_RSP, instr_is_call(instr) ? -8 : 0));
    } else if (opcode == OP_movs || opcode == OP_rep_movs) {
        flow->kind = FLOW_COPY_RANGE;
        describe_range(instr, flow, recorded, opcode == OP_rep_movs);
    } else if (opcode == OP_stos || opcode == OP_rep_stos) {
        flow->kind = FLOW_FILL_RANGE;
        describe_range(instr, flow, recorded, opcode == OP_rep_stos);
    } else if (instr_is_string_op(instr) || instr_is_rep_string_op(instr)) {
        // Their pointers advance by a constant, and only `lods` yields data.
        flow->kind = FLOW_COPY;
        add_input(flow, recorded, memory_operand(instr));
        if (opcode == OP_lods)
            add_output(flow, recorded, instr, instr_get_dst(instr, 0));
    } else if (opcode == OP_vzeroupper || opcode == OP_vzeroall) {
        flow->kind = opcode == OP_vzeroupper ? FLOW_CLEAR_UPPER : FLOW_CLEAR_VECTORS;
    } else if (flow_is_one_of(opcode, vector_saves) || flow_is_one_of(opcode, vector_restores)) {
        flow->kind =
            flow_is_one_of(opcode, vector_saves) ? FLOW_SAVE_VECTORS : FLOW_RESTORE_VECTORS;
        flow->wide = instr_is_xsave(instr) || instr_is_xrstor(instr);
        record(flow, recorded, memory_operand(instr));
    } else {
        describe_data_flow(instr, flow, recorded);
        return flow->output_count || flow->recorded || flow->flags_written;
    }
    return true;
}
