// Leaves no unsafe WRPKRU or XRSTOR sequence in the loaded libc and ld.so, or says which remain.
#include "system.h"

#include <gnu/libc-version.h>
#include <link.h>
#include <signal.h>
#include <stdarg.h>
#include <string.h>

struct search {
    uintptr_t address;
    struct dl_phdr_info file;
};

static int find_holder(struct dl_phdr_info *file, size_t size, void *data) {
    (void)size;
    struct search *search = data;
    search->file = *file;
    for (const Elf64_Phdr *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum;
         part++)
        if (part->p_type == PT_LOAD &&
            is_within((void *)(file->dlpi_addr + part->p_vaddr), part->p_memsz, search->address))
            return 1;
    return 0;
}

// As in a file that `harden degadget` has been over.
bool is_guarded(const struct code *code, const uint8_t *sequence) {
    return code->end - sequence >= GUARDED_XRSTOR_SIZE &&
           !memcmp(sequence, guarded_xrstor, GUARDED_XRSTOR_SIZE);
}

static void secure_code(const struct code *code) {
    for (const uint8_t *at = code->start; (at = find_sequence(at, code->end)); at++) {
        if (is_guarded(code, at))
            continue;
        bool wrpkru = is_wrpkru(at);
        const char *problem = wrpkru ? patch_wrpkru(code, at) : patch_xrstor(code, at);
        if (problem)
            say("warning: an unsafe %s sequence remains at %s+%#lx: %s",
                wrpkru ? "WRPKRU" : "XRSTOR", code->file, (uintptr_t)at - code->bias, problem);
    }
}

static void visit_file(const char *name, uintptr_t address, void (*visit)(const struct code *)) {
    struct search search = {.address = address};
    if (!dl_iterate_phdr(find_holder, &search)) {
        say("warning: %s was not found in memory, so its unsafe sequences remain", name);
        return;
    }
    const struct dl_phdr_info *file = &search.file;
    struct code code = {.file = *file->dlpi_name ? file->dlpi_name : name, .bias = file->dlpi_addr};
    for (const Elf64_Phdr *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum;
         part++) {
        if (part->p_type != PT_LOAD || !(part->p_flags & PF_X))
            continue;
        if ((part->p_flags & (PF_R | PF_W)) != PF_R) {
            say("warning: %s has code that is not read-only, so unsafe sequences may remain there",
                code.file);
            continue;
        }
        uintptr_t start = code.bias + part->p_vaddr;
        const uint8_t *first_page = (const uint8_t *)round_down(start, PAGE);
        // A sequence may begin in the segment before.
        code.start = first_page == code.end ? first_page - (SEQUENCE_SIZE - 1) : first_page;
        code.spare = (const uint8_t *)(start + part->p_memsz);
        code.end = (const uint8_t *)round_up((uintptr_t)code.spare, PAGE);
        visit(&code);
    }
}

void system_each_code(void (*visit)(const struct code *)) {
    // A handler could run an instruction that is half written.
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    // Unlike the address of a function, neither of these can lie in a file that interposes it.
    visit_file("libc", (uintptr_t)gnu_get_libc_version(), visit);
    visit_file("ld.so", _r_debug.r_brk, visit);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void system_start(void) {
    system_each_code(secure_code);
}
