// Finds out what the unwind tables and the plan say of a return address.
#include "../headers.h"
#include "walk.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <unwind.h>

enum { DWARF_RBP = 6, DWARF_RSP = 7, DWARF_RETURN = 16, DWARF_REGISTERS = 18 };
enum { NOT_SAVED, SAVED_AT_OFFSET };

// libgcc keeps this interface for the unwinder of GCC 2. No other gives a frame's rule.
struct frame_state {
    void *cfa;
    void *handler_data;
    long cfa_offset;
    long arguments_size;
    long offsets[DWARF_REGISTERS];
    unsigned short cfa_register;
    unsigned short return_column;
    char saved[DWARF_REGISTERS];
};

// NOLINTNEXTLINE(bugprone-reserved-identifier): libgcc's.
struct frame_state *__frame_state_for(void *instruction, struct frame_state *state);

static const char *const giver_names[] = {
    "strdup", "strndup", "wcsdup", "getdelim", "asprintf", "__asprintf_chk", "realpath", "getcwd",
};

enum { GIVERS = sizeof giver_names / sizeof *giver_names };

static void *givers[GIVERS];
static void *exception_allocator;

void frames_prepare(void) {
    for (int i = 0; i < GIVERS; i++)
        givers[i] = dlsym(RTLD_NEXT, giver_names[i]);
    exception_allocator = dlsym(RTLD_NEXT, "__cxa_allocate_exception");
    if (!exception_allocator)
        dlerror();
}

uint64_t fact_for(uint64_t key) {
    size_t low = 0;
    for (size_t high = sandbox.tables->fact_count; low < high;) {
        size_t middle = (low + high) / 2;
        if (sandbox.facts[middle].key == key)
            return sandbox.facts[middle].value;
        if (sandbox.facts[middle].key < key)
            low = middle + 1;
        else
            high = middle;
    }
    return 0;
}

static bool holds_code(const struct dl_phdr_info *file, uintptr_t address) {
    for (const Elf64_Phdr *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum;
         part++)
        if (part->p_type == PT_LOAD && part->p_flags & PF_X &&
            is_within((void *)(file->dlpi_addr + part->p_vaddr), part->p_memsz, address))
            return true;
    return false;
}

static uint64_t identity_of(const struct dl_phdr_info *file) {
    uint64_t identity = 0;
    const void *build = images_build_id(file, sizeof identity);
    if (build) {
        move_bytes(&identity, build, sizeof identity);
        return identity;
    }
    const char *slash = strrchr(file->dlpi_name, '/');
    for (const char *next = slash ? slash + 1 : file->dlpi_name; *next; next++)
        identity = mix(identity, (uint8_t)*next);
    return identity;
}

static void find_variables(struct frame *frame, uint64_t file, uintptr_t call) {
    const struct variable *end = sandbox.variables + sandbox.tables->variable_count;
    for (const struct variable *each = sandbox.variables; each < end; each++)
        if (each->file == file && each->start <= call && call < each->end &&
            !frame->variable_count++)
            frame->variables = each;
}

static enum origin origin_in(const struct dl_phdr_info *file, uintptr_t address) {
    if (holds_code(file, (uintptr_t)sealed.own_code.start))
        return OF_RUNTIME;
    void *function = _Unwind_FindEnclosingFunction((void *)address);
    if (function && function == exception_allocator)
        return OF_THROW;
    for (int i = 0; function && i < GIVERS; i++)
        if (function == givers[i])
            return OF_GIVER;
    return holds_code(file, (uintptr_t)sealed.c_library.start) || holds_code(file, _r_debug.r_brk)
               ? OF_SYSTEM
               : OF_PROGRAM;
}

static void find_rule(struct frame *frame) {
    struct frame_state state;
    if (!__frame_state_for((void *)(frame->address - 1), &state) ||
        (state.cfa_register != DWARF_RSP && state.cfa_register != DWARF_RBP) ||
        state.saved[DWARF_RETURN] != SAVED_AT_OFFSET || state.offsets[DWARF_RETURN] != -8 ||
        state.saved[DWARF_RBP] > SAVED_AT_OFFSET)
        return;
    frame->size = state.cfa_offset;
    frame->base_is_rbp = state.cfa_register == DWARF_RBP;
    frame->saved_rbp = state.saved[DWARF_RBP] == NOT_SAVED ? 0 : (int32_t)state.offsets[DWARF_RBP];
}

static int describe_in(struct dl_phdr_info *file, size_t size, void *data) {
    (void)size;
    struct frame *frame = data;
    if (!holds_code(file, frame->address - 1))
        return 0;
    uint64_t identity = identity_of(file);
    frame->place = mix(identity, frame->address - file->dlpi_addr);
    frame->origin = origin_in(file, frame->address);
    frame->has_run = fact_for(mix(ABOUT_CALL, frame->place));
    frame->knows_arguments = fact_for(mix(ABOUT_ARGUMENTS, identity));
    frame->argument_bytes = fact_for(mix(ABOUT_ARGUMENTS, frame->place));
    find_variables(frame, identity, frame->address - 1 - file->dlpi_addr);
    find_rule(frame);
    return 1;
}

void frame_describe(struct frame *frame) {
    dl_iterate_phdr(describe_in, frame);
}
