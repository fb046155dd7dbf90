#include "carry.h"

static struct output hot_output, cold_output;
struct output *const hot = &hot_output, *const cold = &cold_output;

// Sets a register to `SECRET_BYTES` unless it is 0.
static void spread_secret(enum reg reg) {
    emit_negate(hot, reg);
    emit_registers(hot, SBB, 8, reg, reg);
    emit_registers(hot, AND, 8, reg, SECRET_BYTES);
}

void carry_mix(enum reg reg) {
    emit_memory(hot, TEST, 8, reg, IN_TASK(implicit_bytes));
    emit_jump(hot, NOT_EQUAL, cold->next);
    spread_secret(reg);
    emit_memory(cold, AND, 8, reg, IN_TASK(derived_bytes));
    for (unsigned bits = 32; bits >= 8; bits /= 2) {
        emit_registers(cold, LOAD, 8, CX, reg);
        emit_rotate(cold, CX, bits);
        emit_registers(cold, OR, 8, reg, CX);
    }
    emit_jump(cold, ALWAYS, hot->next);
}

void carry_choose(enum reg reg) {
    _Static_assert(TAG_CHOSEN == TAG_SECRET << 2, "a shift makes one of the other");
    emit_registers(hot, LOAD, 8, CX, reg);
    emit_registers(hot, AND, 8, CX, SECRET_BYTES);
    emit_registers(hot, XOR, 8, reg, CX);
    emit_shift_left(hot, CX, 2);
    emit_registers(hot, OR, 8, reg, CX);
}

static uint64_t picked_tags(uint64_t index, uint64_t plain_index) {
    uint64_t direct = index & DIRECT_TAGS * EACH_BYTE;
    if (direct && !(direct & plain_index))
        return TAG_SECRET * EACH_BYTE;
    return index & PICKING_TAGS * EACH_BYTE ? TAG_STEERED * EACH_BYTE : 0;
}

void carry_pick(enum reg memos, size_t plain_index) {
    emit_memory(hot, LOAD, 8, SI, memos, plain_index);
    emit_memory(hot, OR, 8, SI, IN_TASK(implicit_bytes));
    emit_registers(hot, TEST, 8, INDEX_TAGS, SI);
    emit_jump(hot, NOT_EQUAL, cold->next);
    spread_secret(INDEX_TAGS);
    emit_registers(cold, LOAD, 8, DI, INDEX_TAGS);
    emit_call(cold, (void *)picked_tags);
    emit_registers(cold, LOAD, 8, INDEX_TAGS, AX);
    emit_jump(cold, ALWAYS, hot->next);
}

bool carry_implicit(uint32_t flags_read, bool is_steered) {
    if (flags_read) {
        emit_constant(hot, IMPLICIT_TAGS, flags_read);
        emit_memory(hot, AND, 4, IMPLICIT_TAGS, TASK, FLAG_TAGS);
        carry_mix(IMPLICIT_TAGS);
        carry_choose(IMPLICIT_TAGS);
    }
    if (is_steered) {
        emit_constant(hot, CX, TAG_STEERED * EACH_BYTE);
        emit_registers(hot, flags_read ? OR : LOAD, 8, IMPLICIT_TAGS, CX);
    }
    return flags_read || is_steered;
}

void carry_to_flags(uint32_t flags) {
    // One store is quicker to read back than three.
    if (flags == (FLAG_CARRY | FLAG_OVERFLOW | FLAG_OTHERS) && !proc_avx512_enabled()) {
        emit_memory(hot, STORE, 4, AX, TASK, FLAG_TAGS);
        return;
    }
    for (unsigned i = 0; flags; i++, flags >>= 8)
        if (flags & 1)
            emit_memory(hot, STORE, 1, AX, TASK, FLAG_TAGS + i);
}
