// How an instruction moves tags, worked out once so that running it needs no decoding.
#pragma once

#include "thread.h"
#include "words.h"

enum flow_kind {
    FLOW_COPY,       // Byte n of each output takes the tags of byte n of the inputs.
    FLOW_MIX,        // Every byte of each output takes the tags of all inputs.
    FLOW_CALL,       // The recorded address is the return slot.
    FLOW_RETURN,     // Likewise.
    FLOW_COPY_RANGE, // Records rdi, rsi and rcx; `outputs[0].size` is the element's.
    FLOW_FILL_RANGE, // Likewise.
    FLOW_CLEAR_UPPER,
    FLOW_CLEAR_VECTORS,
    FLOW_SAVE_VECTORS,
    FLOW_RESTORE_VECTORS,
};

enum { MOST_INPUTS = 5, MOST_OUTPUTS = 4, MOST_RECORDED = 5, IN_REGISTER = 0xff };

// A buffer holds this many blocks of at most BLOCK_INSTRUCTIONS.
enum { BUFFERED_BLOCKS = 512, BLOCK_INSTRUCTIONS = 256, RECORD_HEADER = 2 };
enum {
    BUFFER_WORDS = (BUFFERED_BLOCKS + 1) * (RECORD_HEADER + BLOCK_INSTRUCTIONS * MOST_RECORDED)
};

struct operand {
    uint8_t record; // Which recorded address, or IN_REGISTER.
    uint8_t size;
    uint8_t cleared; // An output register is zeroed up to this size.
    uint8_t index;   // Tags of a memory operand's index register.
    uint16_t tags;   // Tags of the register, or of a memory operand's base register.
};

struct flow {
    struct instruction *at;
    uint8_t kind;
    uint8_t input_count;
    uint8_t output_count;
    uint8_t recorded;
    bool wide;      // Some operand is larger than 8 bytes.
    bool compares;  // Its result only tells how its inputs compare.
    uint8_t traits; // For the observer.
    uint32_t flags_read;
    uint32_t flags_written;
    struct operand inputs[MOST_INPUTS];
    struct operand outputs[MOST_OUTPUTS];
};

// A record in a thread's buffer is what `observer_block` made of one of these, the stack pointer,
// and each flow's addresses.
struct block {
    uint64_t runs;
    uint32_t instruction_count;
    uint32_t flow_count;
    uint32_t record_size;
    uint32_t access_count; // Instructions that touch memory.
    uint32_t branch_flags; // Those that its last instruction branches on.
    bool leaves_function;
    bool is_thunk; // It only jumps through a slot, as a PLT entry does.
    struct instruction **instructions;
    struct block *next;
    struct flow flows[];
};

// Describes `instr`, and lists the operands whose addresses must be recorded before it runs.
// Returns false if it neither moves tags nor touches memory.
bool flow_describe(instr_t *instr, struct flow *flow, opnd_t recorded[MOST_RECORDED]);

// The flags whose tags an instruction takes.
uint32_t flow_flags_read(instr_t *instr, const struct instruction *at);

static inline uint8_t flow_read_flags(struct thread *thread, const struct flow *flow) {
    uint32_t tags = *thread_flags(thread) & flow->flags_read;
    return tags ? tags_chosen(fold(tags)) : 0;
}

static inline void flow_write_flags(struct thread *thread, const struct flow *flow, uint8_t tags) {
    *thread_flags(thread) ^= (*thread_flags(thread) ^ tags * EACH_FLAG) & flow->flags_written;
}

static inline bool jumps_through_slot(instr_t *instr) {
    return instr_get_opcode(instr) == OP_jmp_ind && opnd_is_rel_addr(instr_get_target(instr));
}

// The list ends with 0.
bool flow_is_one_of(int opcode, const int *list);

// Whether the bytes that it touches depend on a mask or on a vector of indices.
bool flow_is_scattered(instr_t *instr);

// The offset of a register's tags, or NO_TAGS if they are not followed.
unsigned flow_register_tags(reg_id_t reg);
