#include "shapes.h"

#include "../store.h"

// clang-format off
static const int ands[] = {OP_and, OP_pand, OP_vpand, OP_andps, OP_vandps, OP_andpd, OP_vandpd, 0};
static const int ors[] = {OP_or, OP_por, OP_vpor, OP_orps, OP_vorps, 0};
static const int second_inverted[] = {OP_pandn, OP_andnps, 0};
static const int first_inverted[] = {OP_andn, OP_vpandn, OP_vandnps, 0};
static const int other_xors[] = {OP_xorpd, OP_vxorpd, OP_vpxord, OP_vpxorq, 0};

// Each byte of the result is a byte of a source, or zero.
static const int permutations[] = {
    OP_bswap, OP_movbe, OP_movss, OP_movsd, OP_vmovss, OP_vmovsd, OP_movlps, OP_movhps, OP_movlpd,
    OP_movhpd, OP_vmovlps, OP_vmovhps, OP_vmovlpd, OP_vmovhpd, OP_movddup, OP_vmovddup, OP_vlddqu,
    OP_pinsrb, OP_pinsrw, OP_pinsrd, OP_vpinsrb, OP_vpinsrw, OP_vpinsrd, OP_vpinsrq, OP_pextrb,
    OP_pextrw, OP_pextrd, OP_vpextrb, OP_vpextrw, OP_vpextrd, OP_vpextrq, OP_insertps, OP_vinsertps,
    OP_vinserti128, OP_vinsertf128, OP_vextracti128, OP_vextractf128, OP_vperm2i128, OP_vperm2f128,
    OP_vpermq, OP_pshufd, OP_vpshufd, OP_shufps, OP_vshufps, OP_shufpd, OP_vshufpd, OP_palignr,
    OP_vpalignr, OP_pslldq, OP_psrldq, OP_vpslldq, OP_vpsrldq, OP_pblendw, OP_vpblendw, OP_vpblendd,
    OP_blendps, OP_vblendps, OP_blendpd, OP_vblendpd, OP_punpckldq, OP_vpunpckldq, OP_punpcklqdq,
    OP_punpckhqdq, OP_vpunpcklqdq, OP_vpunpckhqdq, OP_unpcklpd, OP_vpbroadcastb, OP_vpbroadcastw,
    OP_vpbroadcastd, OP_vpbroadcastq, OP_vbroadcasti128, OP_vbroadcastf128, 0};

// The source that says where the others go, unless there is an immediate.
static const struct controlled {
    int opcode;
    uint8_t kind, control, lane;
    bool has_lane_counts;
} controlled[] = {
    {OP_pshufb, SHAPE_PERMUTE, 0, 0, false}, {OP_vpshufb, SHAPE_PERMUTE, 1, 0, false},
    {OP_pblendvb, SHAPE_PERMUTE, 1, 0, false}, {OP_vpblendvb, SHAPE_PERMUTE, 2, 0, false},
    {OP_vblendvps, SHAPE_PERMUTE, 2, 0, false}, {OP_vblendvpd, SHAPE_PERMUTE, 2, 0, false},
    {OP_vpermd, SHAPE_PERMUTE, 0, 0, false},
    {OP_shl, SHAPE_LEFT, 0, 0, false}, {OP_shlx, SHAPE_LEFT, 1, 0, false},
    {OP_shr, SHAPE_RIGHT, 0, 0, false}, {OP_shrx, SHAPE_RIGHT, 1, 0, false},
    {OP_sar, SHAPE_SIGNED_RIGHT, 0, 0, false}, {OP_sarx, SHAPE_SIGNED_RIGHT, 1, 0, false},
    {OP_rol, SHAPE_ROTATE_LEFT, 0, 0, false}, {OP_ror, SHAPE_ROTATE_RIGHT, 0, 0, false},
    {OP_rorx, SHAPE_ROTATE_RIGHT, 1, 0, false}, {OP_bzhi, SHAPE_CLEAR_HIGH, 1, 0, false},
    {OP_pdep, SHAPE_DEPOSIT, 0, 0, false}, {OP_pext, SHAPE_EXTRACT, 0, 0, false},
    {OP_psllq, SHAPE_LEFT, 0, 8, false}, {OP_vpsllq, SHAPE_LEFT, 1, 8, false},
    {OP_psrlq, SHAPE_RIGHT, 0, 8, false}, {OP_vpsrlq, SHAPE_RIGHT, 1, 8, false},
    {OP_vpsllvq, SHAPE_LEFT, 1, 8, true}, {OP_vpsrlvq, SHAPE_RIGHT, 1, 8, true},
    {0}};
// clang-format on

enum { CHUNK = 1 << 16, LONGEST_STUB = 128 };

// Not those of MMX or AVX-512, nor ah and its kin.
static bool is_plain(opnd_t opnd) {
    if (!opnd_is_reg(opnd))
        return true;
    reg_id_t reg = opnd_get_reg(opnd);
    if (reg_is_gpr(reg))
        return flow_register_tags(reg) % 8 == 0 && flow_register_tags(reg) != NO_TAGS;
    return (reg_is_strictly_xmm(reg) || reg_is_strictly_ymm(reg)) &&
           flow_register_tags(reg) < VECTOR_TAGS + 16 * VECTOR_SIZE;
}

static bool has_plain_operands(instr_t *instr) {
    for (int i = 0; i < instr_num_srcs(instr); i++)
        if (!is_plain(instr_get_src(instr, i)))
            return false;
    return instr_num_srcs(instr) <= MOST_TERMS && instr_num_dsts(instr) &&
           is_plain(instr_get_dst(instr, 0));
}

static opnd_t slot_for(unsigned index, opnd_size_t size) {
    return opnd_create_base_disp(DR_REG_RDI, DR_REG_NULL, 0, (int)(index * sizeof(vector)), size);
}

// What stands for an operand in a stub. No permutation has two general registers.
static opnd_t stand_in(opnd_t opnd, unsigned index) {
    if (opnd_is_memory_reference(opnd))
        return slot_for(index, opnd_get_size(opnd));
    if (opnd_is_reg(opnd) && reg_is_gpr(opnd_get_reg(opnd)))
        return opnd_create_reg(reg_resize_to_opsz(DR_REG_RAX, reg_get_size(opnd_get_reg(opnd))));
    return opnd;
}

static void add_move(void *context, instrlist_t *stub, opnd_t opnd, unsigned index, bool stores) {
    if (!opnd_is_reg(opnd))
        return;
    bool is_general = reg_is_gpr(opnd_get_reg(opnd));
    opnd_t reg = opnd_create_reg(is_general ? DR_REG_RAX : opnd_get_reg(opnd));
    opnd_t slot = slot_for(index, reg_get_size(opnd_get_reg(reg)));
    int opcode = !is_general ? OP_vmovdqu : stores ? OP_mov_st : OP_mov_ld;
    instrlist_append(
        stub, instr_create_1dst_1src(context, opcode, stores ? slot : reg, stores ? reg : slot));
}

static byte *encode(void *context, instrlist_t *stub) {
    static byte *next, *end;
    if (end - next < LONGEST_STUB) {
        next = dr_nonheap_alloc(CHUNK, DR_MEMPROT_READ | DR_MEMPROT_WRITE | DR_MEMPROT_EXEC);
        if (!next)
            fail("out of memory for compiled code");
        end = next + CHUNK;
    }
    byte *start = next, *after = instrlist_encode(context, stub, start, false);
    next = after ? after : next;
    return after ? start : NULL;
}

static byte *make_stub(void *context, instr_t *instr, unsigned control) {
    instrlist_t *stub = instrlist_create(context);
    instr_t *copy = instr_clone(context, instr);
    opnd_t result = instr_get_dst(instr, 0);
    add_move(context, stub, result, MOST_TERMS, false);
    for (int i = 0; i < instr_num_srcs(instr); i++) {
        add_move(context, stub, instr_get_src(instr, i), i, false);
        instr_set_src(copy, i, stand_in(instr_get_src(instr, i), i));
    }
    if (control != NO_INPUT)
        add_move(context, stub, instr_get_src(instr, control), control, false);
    instr_set_dst(copy, 0, stand_in(result, MOST_TERMS));
    instrlist_append(stub, copy);
    add_move(context, stub, result, MOST_TERMS, true);
    instrlist_append(stub, INSTR_CREATE_vzeroupper(context));
    instrlist_append(stub, INSTR_CREATE_ret(context));
    byte *start = encode(context, stub);
    instrlist_clear_and_destroy(context, stub);
    return start;
}

static struct shape classify(int opcode) {
    struct shape shape = {.control = NO_INPUT};
    if (opcode == OP_xchg)
        shape.kind = SHAPE_SWAP;
    else if (opcode >= OP_cmovo && opcode <= OP_cmovnle)
        shape.kind = SHAPE_SELECT;
    else if (flow_is_one_of(opcode, ands))
        shape.kind = SHAPE_AND;
    else if (flow_is_one_of(opcode, ors))
        shape.kind = SHAPE_OR;
    else if (flow_is_one_of(opcode, permutations))
        shape.kind = SHAPE_PERMUTE;
    else if (flow_is_one_of(opcode, first_inverted) || flow_is_one_of(opcode, second_inverted))
        shape = (struct shape){.kind = SHAPE_AND_NOT,
                               .control = flow_is_one_of(opcode, second_inverted)};
    for (const struct controlled *known = controlled; known->opcode; known++)
        if (known->opcode == opcode)
            shape = (struct shape){.kind = known->kind,
                                   .control = known->control,
                                   .lane = known->lane,
                                   .has_lane_counts = known->has_lane_counts};
    return shape;
}

static void describe_terms(instr_t *instr, struct shape *shape) {
    uint8_t inputs = 0;
    for (int i = 0; i < instr_num_srcs(instr); i++)
        if (shape->kind > SHAPE_PERMUTE && opnd_is_immed_int(instr_get_src(instr, i)))
            shape->control = i;
    for (int i = 0; i < MOST_TERMS; i++) {
        struct term *term = &shape->terms[i];
        term->input = NO_INPUT;
        if (i >= instr_num_srcs(instr))
            continue;
        opnd_t source = instr_get_src(instr, i);
        if (opnd_is_immed_int(source)) {
            term->value = VALUE_IMMEDIATE;
            term->immediate = opnd_get_immed_int(source);
            continue;
        }
        term->input = inputs++;
        term->reg = opnd_is_reg(source) ? opnd_get_reg(source) : DR_REG_NULL;
        if (i == shape->control || (shape->kind >= SHAPE_AND && shape->kind < SHAPE_PERMUTE))
            term->value = opnd_is_reg(source) ? VALUE_CAPTURED : VALUE_IN_MEMORY;
    }
}

struct shape *shape_of(void *context, instr_t *instr, struct flow *flow) {
    int opcode = instr_get_opcode(instr);
    if (flow->kind > FLOW_MIX || !flow->input_count)
        return NULL;
    if (flow_is_one_of(opcode, other_xors))
        flow->kind = FLOW_COPY;
    struct shape shape = classify(opcode);
    if (shape.kind == SHAPE_NONE || !has_plain_operands(instr))
        return NULL;
    describe_terms(instr, &shape);
    if (shape.kind == SHAPE_PERMUTE) {
        shape.permute = (void (*)(vector *))make_stub(context, instr, shape.control);
        if (!shape.permute)
            return NULL;
    }
    struct shape *kept = store_take(sizeof *kept);
    *kept = shape;
    return kept;
}
