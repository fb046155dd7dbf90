// Interpreting flows costs a hundred times what the program's own instructions do. So each block
// becomes straight code, which calls `memory.c` only when an access leaves the range in its memo or
// a store changes tags.
#include "compile.h"

#include "../branches.h"
#include "../special.h"
#include "../words.h"
#include "carry.h"
#include "memory.h"
#include "settings.h"
#include "values.h"

// What else the compiled code keeps in registers.
#define ADDRESSES BP
#define MEMOS R12
#define FIRST_TAGS R13 // Where the tags of a memory operand lie. R14 is for a second one.

#define IN_MEMO(operand, field) MEMOS, (operand)->memo + offsetof(struct memo, field)

enum { CHUNK = 4 << 20, LONGEST_FLOW = 4096, MEMORY_OPERANDS = 2 };

struct memory_operand {
    struct access *access;
    uint8_t record;
    size_t address; // Its offset from ADDRESSES.
    size_t memo;
    enum reg tags;
};

struct step {
    const struct flow *flow;
    struct memory_operand operands[MEMORY_OPERANDS];
    unsigned operand_count;
    const struct memory_operand *indexed; // The one whose index's tags are in INDEX_TAGS.
    bool is_steered;
};

static struct memory_operand *find_operand(struct step *step, const struct operand *operand) {
    for (unsigned i = 0; i < step->operand_count; i++)
        if (step->operands[i].record == operand->record)
            return &step->operands[i];
    return NULL;
}

static void add_operand(struct step *step, const struct operand *operand, bool stores) {
    if (operand->record == IN_REGISTER)
        return;
    struct memory_operand *found = find_operand(step, operand);
    if (!found) {
        if (step->operand_count == MEMORY_OPERANDS)
            fail("an instruction has more memory operands than the tracer can follow");
        found = &step->operands[step->operand_count];
        *found = (struct memory_operand){.access = store_take(sizeof *found->access),
                                         .record = operand->record,
                                         .tags = FIRST_TAGS + step->operand_count++};
        *found->access =
            (struct access){.at = step->flow->at,
                            .size = operand->size ? operand->size : 1,
                            .saves_register = step->flow->traits & TRAIT_SAVES_REGISTER};
    }
    found->access->stores |= stores;
    found->access->loads |= !stores;
}

// On a detour: calls function(task, access, DX, CX, R8).
static void call_for(const struct memory_operand *operand, void *function) {
    emit_registers(cold, LOAD, 8, DI, TASK);
    emit_constant(cold, SI, (uintptr_t)operand->access);
    emit_call(cold, function);
}

static void find_tags(const struct memory_operand *operand, bool may_be_local) {
    enum reg address = operand->tags;
    emit_memory(hot, LOAD, 8, address, ADDRESSES, operand->address);
    uint8_t *miss = cold->next;
    emit_registers(cold, LOAD, 8, DX, address);
    emit_memory(cold, LEA, 8, CX, IN_MEMO(operand, low));
    call_for(operand, (void *)memory_missed);
    emit_registers(cold, LOAD, 8, address, AX);
    struct output back = *cold;
    emit_jump(cold, ALWAYS, cold->next);

    struct output *out = may_be_local ? cold : hot;
    if (may_be_local) {
        emit_memory(hot, CMP, 8, address, IN_TASK(frame_low));
        emit_jump(hot, BELOW, cold->next);
        emit_memory(hot, CMP, 8, address, IN_TASK(frame_high));
        emit_jump(hot, NOT_BELOW, cold->next);
        emit_memory(hot, ADD, 8, address, IN_TASK(frame_to_tags));
    }
    emit_registers(out, LOAD, 8, AX, address);
    emit_memory(out, SUB, 8, AX, IN_MEMO(operand, low));
    emit_memory(out, CMP, 8, AX, IN_MEMO(operand, span));
    emit_jump(out, NOT_BELOW, miss);
    emit_memory(out, LOAD, 8, AX, IN_MEMO(operand, guard));
    emit_memory(out, LOAD, 8, AX, AX, 0);
    emit_memory(out, CMP, 8, AX, IN_MEMO(operand, expected));
    emit_jump(out, NOT_EQUAL, miss);
    emit_memory(out, ADD, 8, address, IN_MEMO(operand, to_tags));
    if (may_be_local)
        emit_jump(cold, ALWAYS, hot->next);
    emit_jump(&back, ALWAYS, hot->next);
}

static void note_stored_line(const struct memory_operand *operand) {
    emit_memory(hot, LOAD, 8, DX, ADDRESSES, operand->address);
    emit_shift_right(hot, DX, LINE_BITS);
    emit_registers(hot, LOAD_BYTE, 4, CX, DX);
    emit_shift_left(hot, CX, 3);
    emit_registers(hot, ADD, 8, CX, TASK);
    emit_memory(hot, CMP, 8, DX, CX, offsetof(struct task, stored_lines));
    emit_jump(hot, NOT_EQUAL, cold->next);
    call_for(operand, (void *)values_line_stored);
    emit_jump(cold, ALWAYS, hot->next);
}

// An entry picked from a table by a secret index is a secret.
static void find_index_tags(struct step *step, const struct operand *input) {
    if (input->record == IN_REGISTER || (input->tags == NO_TAGS && input->index == NO_TAGS))
        return;
    step->indexed = find_operand(step, input);
    emit_memory(hot, LOAD, 8, INDEX_TAGS, TASK, input->tags);
    if (input->index != NO_TAGS)
        emit_memory(hot, OR, 8, INDEX_TAGS, TASK, input->index);
    carry_pick(IN_MEMO(step->indexed, plain_index));
}

// How many bytes of an operand's word at `offset` one instruction can move.
static unsigned part_size(unsigned size, unsigned offset) {
    unsigned left = size > offset ? size - offset : 0;
    return left >= 8 ? 8 : left >= 4 ? 4 : left >= 2 ? 2 : left;
}

static void load_part(enum reg to, unsigned size, enum reg base, size_t offset) {
    emit_memory(hot,
                size == 1   ? LOAD_BYTE
                : size == 2 ? LOAD_TWO_BYTES
                            : LOAD,
                size == 8 ? 8 : 4, to, base, offset);
}

static const enum reg kept[] = {AX, CX, INDEX_TAGS, IMPLICIT_TAGS};

static void keep_registers(void) {
    for (int i = 0; i < 4; i++)
        emit_push(cold, kept[i]);
}

static void restore_registers(void) {
    for (int i = 3; i >= 0; i--)
        emit_pop(cold, kept[i]);
}

static void watch_for_worker(const struct memory_operand *operand, enum reg tags) {
    if (operand->access->saves_register || operand->access->at->role != ROLE_PROGRAM)
        return;
    emit_memory(hot, TEST, 8, tags, IN_MEMO(operand, not_a_worker));
    emit_jump(hot, NOT_EQUAL, cold->next);
    keep_registers();
    emit_memory(cold, LEA, 8, DX, IN_MEMO(operand, low));
    call_for(operand, (void *)memory_found_worker);
    restore_registers();
    emit_jump(cold, ALWAYS, hot->next);
}

// Adds the inputs' words at `offset` to AX, which `is_set` or not. Returns whether it now is.
static bool gather_word(struct step *step, unsigned offset, bool is_set) {
    for (unsigned i = 0; i < step->flow->input_count; i++) {
        const struct operand *input = &step->flow->inputs[i];
        const struct memory_operand *operand = find_operand(step, input);
        unsigned size = part_size(input->size, offset);
        enum reg to = is_set ? CX : AX;
        if (!size)
            continue;
        load_part(to, size, operand ? operand->tags : TASK, offset + (operand ? 0 : input->tags));
        if (operand && operand == step->indexed)
            emit_registers(hot, OR, size, to, INDEX_TAGS);
        if (operand)
            watch_for_worker(operand, to);
        if (is_set)
            emit_registers(hot, OR, 8, AX, CX);
        is_set = true;
    }
    return is_set;
}

// The C library's copies overlap, so there a second store says nothing.
static void watch_for_rewrite(const struct memory_operand *operand, unsigned size) {
    if (operand->access->saves_register || operand->access->at->role != ROLE_PROGRAM)
        return;
    emit_memory(hot, TEST, size, AX, IN_MEMO(operand, not_rewritten));
    emit_jump(hot, NOT_EQUAL, cold->next);
    keep_registers();
    emit_memory(cold, LOAD, 8, DX, ADDRESSES, operand->address);
    emit_memory(cold, LEA, 8, CX, IN_MEMO(operand, low));
    call_for(operand, (void *)memory_rewritten);
    restore_registers();
    emit_jump(cold, ALWAYS, hot->next);
}

static void store_part(const struct memory_operand *operand, unsigned offset, unsigned size) {
    watch_for_worker(operand, AX);
    emit_memory(hot, CMP, size, AX, operand->tags, offset);
    emit_jump(hot, NOT_EQUAL, cold->next);
    keep_registers();
    emit_memory(cold, LOAD, 8, DX, ADDRESSES, operand->address);
    emit_memory(cold, LEA, 8, DX, DX, offset);
    emit_constant(cold, CX, size);
    emit_registers(cold, LOAD, 8, R8, AX);
    call_for(operand, (void *)memory_retag);
    restore_registers();
    struct output back = *cold;
    emit_jump(cold, ALWAYS, cold->next);
    watch_for_rewrite(operand, size);
    emit_jump(&back, ALWAYS, hot->next);
}

static void spread_word(struct step *step, unsigned offset) {
    for (unsigned i = 0; i < step->flow->output_count; i++) {
        const struct operand *output = &step->flow->outputs[i];
        const struct memory_operand *operand = find_operand(step, output);
        unsigned size = part_size(output->size, offset);
        unsigned cleared = operand ? size : part_size(output->cleared, offset);
        if (operand && size) {
            store_part(operand, offset, size);
        } else if (cleared) {
            if (cleared != size)
                emit_registers(hot, size ? LOAD : XOR, 4, CX, size ? AX : CX);
            emit_memory(hot, STORE, cleared, cleared == size ? AX : CX, TASK,
                        output->tags + offset);
        }
    }
}

static void move_tags(struct step *step) {
    const struct flow *flow = step->flow;
    unsigned widest = 0;
    for (unsigned i = 0; i < flow->output_count; i++) {
        const struct operand *output = &flow->outputs[i];
        unsigned size = output->record == IN_REGISTER ? output->cleared : output->size;
        widest = size > widest ? size : widest;
    }
    for (unsigned i = 0; widest && i < flow->input_count && !step->indexed; i++)
        find_index_tags(step, &flow->inputs[i]);
    bool is_implicit = carry_implicit(flow->flags_read, step->is_steered);
    if (flow->kind != FLOW_COPY || !widest || flow->flags_written) {
        bool is_set = false;
        for (unsigned offset = 0; offset < VECTOR_SIZE; offset += 8)
            is_set = gather_word(step, offset, is_set);
        if (!widest && !flow->flags_written)
            return;
        if (is_set)
            carry_mix(AX);
        else
            emit_registers(hot, XOR, 4, AX, AX);
        if (flow->compares)
            carry_choose(AX);
        if (is_implicit)
            emit_registers(hot, OR, 8, AX, IMPLICIT_TAGS);
        carry_to_flags(flow->flags_written);
    }
    for (unsigned offset = 0; offset < widest; offset += 8) {
        if (flow->kind == FLOW_COPY && !gather_word(step, offset, false))
            emit_registers(hot, XOR, 4, AX, AX);
        else if (flow->kind == FLOW_COPY && !(flow->traits & TRAIT_MOVES))
            emit_memory(hot, AND, 8, AX, IN_TASK(derived_bytes));
        if (flow->kind == FLOW_COPY && is_implicit)
            emit_registers(hot, OR, 8, AX, IMPLICIT_TAGS);
        spread_word(step, offset);
    }
}

// Returns how many memos it uses.
static unsigned compile_flow(const struct flow *flow, size_t first_address, size_t first_memo,
                             bool is_steered) {
    if (flow->kind > FLOW_RETURN) {
        emit_registers(hot, LOAD, 8, DI, TASK);
        emit_constant(hot, SI, (uintptr_t)flow);
        emit_memory(hot, LEA, 8, DX, ADDRESSES, 8 * first_address);
        emit_call(hot, (void *)special_run);
        return 0;
    }
    struct step step = {.flow = flow, .is_steered = is_steered && branches_steer(flow)};
    for (unsigned i = 0; i < flow->input_count; i++)
        add_operand(&step, &flow->inputs[i], false);
    for (unsigned i = 0; i < flow->output_count; i++)
        add_operand(&step, &flow->outputs[i], true);
    for (unsigned i = 0; i < step.operand_count; i++) {
        struct memory_operand *operand = &step.operands[i];
        operand->address = 8 * (first_address + operand->record);
        operand->memo = sizeof(struct memo) * (first_memo + i);
        find_tags(operand, flow->traits & TRAIT_MAY_BE_LOCAL);
        if (settings.follows_values && operand->access->stores && !flow->at->is_push)
            note_stored_line(operand);
    }
    move_tags(&step);
    return step.operand_count;
}

static void gather_taken(const struct code *code) {
    for (unsigned i = 0; i < code->taken_count; i++) {
        load_part(i ? CX : AX, part_size(code->taken[i].size, 0), TASK, code->taken[i].tags);
        if (i)
            emit_registers(hot, OR, 8, AX, CX);
    }
    if (code->taken_count)
        emit_memory(hot, STORE, 8, AX, IN_TASK(taken_tags));
}

static void make_room(size_t size) {
    if (hot->next + size <= hot->end && cold->next + size <= cold->end)
        return;
    uint8_t *chunk = dr_nonheap_alloc(CHUNK, DR_MEMPROT_READ | DR_MEMPROT_WRITE | DR_MEMPROT_EXEC);
    if (!chunk)
        fail("out of memory for compiled code");
    *hot = (struct output){chunk, chunk + CHUNK / 2};
    *cold = (struct output){hot->end, chunk + CHUNK};
}

replayer *compile_flows(struct code *code, unsigned count, unsigned steered_count) {
    static const enum reg saved[] = {BX, BP, R12, R13, R14, R15, CX};
    enum { SAVED = sizeof saved / sizeof *saved };
    make_room((count + 1) * (size_t)LONGEST_FLOW);
    replayer *start = (replayer *)hot->next;
    for (int i = 0; i < SAVED; i++)
        emit_push(hot, saved[i]);
    emit_registers(hot, LOAD, 8, TASK, DI);
    emit_registers(hot, LOAD, 8, ADDRESSES, SI);
    emit_registers(hot, LOAD, 8, MEMOS, DX);
    emit_constant(hot, SECRET_BYTES, TAG_SECRET * EACH_BYTE);
    gather_taken(code);
    unsigned addresses = 0, memos = 0;
    for (const struct flow *flow = code->block->flows; count; count--, flow++) {
        memos += compile_flow(flow, addresses, memos, flow < code->block->flows + steered_count);
        addresses += flow->recorded;
    }
    for (int i = SAVED - 1; i >= 0; i--)
        emit_pop(hot, saved[i]);
    emit_return(hot);
    code->memo_count = memos > code->memo_count ? memos : code->memo_count;
    return start;
}
