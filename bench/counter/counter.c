// A DynamoRIO client that lists the memory instructions which run with the long-term key open.
//
// It takes the second key that the process allocates for that one, and follows WRPKRU. Each process
// appends "file offset" lines to the file that the client's argument names.
#include <dr_api.h>
#include <signal.h>
#include <stdint.h>
#include <sys/syscall.h>

static const char *output;
static int allocated_keys;
static uint32_t closed_bit;
static reg_id_t segment;
static uint slots;

// Thread-local words. The first is 0 while the key is open, so that `jrcxz` can test it.
enum { IS_CLOSED, SAVED_RCX, SLOT_COUNT };

struct block {
    bool is_listed;
    int count;
    app_pc accesses[];
};

static opnd_t slot(int index) {
    return opnd_create_far_base_disp(segment, DR_REG_NULL, DR_REG_NULL, 0, (int)slots + 8 * index,
                                     OPSZ_8);
}

static void set_closed(bool closed) {
    ((uint64_t *)((char *)dr_get_dr_segment_base(segment) + slots))[IS_CLOSED] = closed;
}

static void on_wrpkru(uint64_t value) {
    set_closed(!closed_bit || value & closed_bit);
}

static void on_open_block(struct block *block) {
    if (__atomic_test_and_set(&block->is_listed, __ATOMIC_RELAXED))
        return;
    module_data_t *module = dr_lookup_module(block->accesses[0]);
    static file_t file = INVALID_FILE;
    // It stays open, since a worker may give up its rights.
    if (file == INVALID_FILE)
        file = dr_open_file(output, DR_FILE_WRITE_APPEND);
    for (int i = 0; module && i < block->count; i++)
        dr_fprintf(file, "%s %lu\n", dr_module_preferred_name(module),
                   block->accesses[i] - module->start + (uintptr_t)module->preferred_base);
    dr_free_module_data(module);
}

// As `harden show` counts them: an explicit memory operand that is read or written.
static bool is_access(instr_t *instr) {
    int opcode = instr_get_opcode(instr);
    if (opcode == OP_nop_modrm || instr_is_return(instr) || instr_is_string_op(instr) ||
        instr_is_rep_string_op(instr) || opcode == OP_leave)
        return false;
    if (opcode == OP_push || opcode == OP_push_imm || instr_is_call(instr))
        return opnd_is_memory_reference(instr_get_src(instr, 0));
    if (opcode == OP_pop)
        return opnd_is_memory_reference(instr_get_dst(instr, 0));
    return instr_reads_memory(instr) || instr_writes_memory(instr);
}

static void watch_block(void *context, instrlist_t *code, struct block *block) {
    instr_t *first = instrlist_first(code);
    opnd_t rcx = opnd_create_reg(DR_REG_RCX);
    instr_t *open = INSTR_CREATE_label(context);
    instr_t *done = INSTR_CREATE_label(context);
    instr_t *test[] = {INSTR_CREATE_mov_st(context, slot(SAVED_RCX), rcx),
                       INSTR_CREATE_mov_ld(context, rcx, slot(IS_CLOSED)),
                       INSTR_CREATE_jecxz(context, opnd_create_instr(open)),
                       INSTR_CREATE_jmp(context, opnd_create_instr(done)), open};
    for (size_t i = 0; i < sizeof test / sizeof(instr_t *); i++)
        instrlist_meta_preinsert(code, first, test[i]);
    dr_insert_clean_call(context, code, first, (void *)on_open_block, false, 1,
                         OPND_CREATE_INTPTR(block));
    instrlist_meta_preinsert(code, first, done);
    instrlist_meta_preinsert(code, first, INSTR_CREATE_mov_ld(context, rcx, slot(SAVED_RCX)));
}

static dr_emit_flags_t on_block(void *context, void *tag, instrlist_t *code, bool for_trace,
                                bool translating) {
    (void)tag, (void)for_trace, (void)translating;
    size_t count = 0;
    for (instr_t *instr = instrlist_first(code); instr; instr = instr_get_next(instr))
        count += is_access(instr);
    struct block *block = dr_global_alloc(sizeof *block + count * sizeof(app_pc));
    *block = (struct block){0};
    for (instr_t *instr = instrlist_first(code); instr; instr = instr_get_next(instr)) {
        if (is_access(instr))
            block->accesses[block->count++] = instr_get_app_pc(instr);
        if (instr_get_opcode(instr) == OP_wrpkru)
            dr_insert_clean_call(context, code, instr, (void *)on_wrpkru, false, 1,
                                 opnd_create_reg(DR_REG_RAX));
    }
    if (count)
        watch_block(context, code, block);
    return DR_EMIT_STORE_TRANSLATIONS;
}

static void on_thread_start(void *context) {
    (void)context;
    set_closed(true);
}

static bool wants_system_call(void *context, int number) {
    (void)context;
    return number == SYS_pkey_alloc;
}

static void after_system_call(void *context, int number) {
    if (number == SYS_pkey_alloc && ++allocated_keys == 2)
        closed_bit = 1U << 2 * dr_syscall_get_result(context);
}

// DynamoRIO can lose the second of two signals that end one `sigsuspend`. A stopping nginx would
// then miss its worker's exit over a timer that it needs only if the worker hangs.
static dr_signal_action_t on_signal(void *context, dr_siginfo_t *info) {
    (void)context;
    return info->sig == SIGALRM ? DR_SIGNAL_SUPPRESS : DR_SIGNAL_DELIVER;
}

DR_EXPORT void dr_client_main(client_id_t id, int argc, const char *argv[]) {
    (void)id;
    DR_ASSERT(argc == 2 && dr_raw_tls_calloc(&segment, &slots, SLOT_COUNT, 0));
    output = argv[1];
    dr_register_bb_event(on_block);
    dr_register_signal_event(on_signal);
    dr_register_thread_init_event(on_thread_start);
    dr_register_filter_syscall_event(wants_system_call);
    dr_register_post_syscall_event(after_system_call);
}
