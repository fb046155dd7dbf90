// Finds the sandbox's plan and its libraries among the loaded files.
#include "../headers.h"
#include "arenas.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

struct sandbox sandbox;

// These run the program's handlers, so a library calls them as it would a callback.
static const char *const leaving_names[] = {"exit", "quick_exit", "fork", "err",
                                            "errx", "verr",       "verrx"};

static unsigned code_count;

// The files with gates are numbered after the input and the other own files.
void sandbox_link(unsigned image, struct links *links) {
    if (image == sealed.tables->image_count ||
        image < sealed.tables->image_count + sealed.own->file_count)
        return;
    links->level_offset = (char *)&side.is_inside - (char *)__builtin_thread_pointer();
    links->gate = sandbox_gate;
    links->branch = sandbox_branch;
}

bool is_inside_code(uintptr_t address) {
    for (const struct stretch *code = sandbox.code; code->end; code++)
        if (bytes_hold((struct bytes){code->start, code->end}, address))
            return code->is_inside;
    return false;
}

static void add_code(struct bytes bytes, bool is_inside) {
    if (code_count == MOST_CODE - 1)
        stop_starting("the sandboxed libraries need too many others");
    sandbox.code[code_count++] = (struct stretch){bytes.start, bytes.end, is_inside};
}

static struct bytes extent_of(const struct dl_phdr_info *file) {
    struct bytes extent = {UINTPTR_MAX, 0};
    for (const Elf64_Phdr *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum;
         part++) {
        uintptr_t start = file->dlpi_addr + part->p_vaddr;
        if (part->p_type == PT_LOAD && start < extent.start)
            extent.start = start;
        if (part->p_type == PT_LOAD && start + part->p_memsz > extent.end)
            extent.end = start + part->p_memsz;
    }
    return extent;
}

static int inspect(struct dl_phdr_info *file, size_t size, void *tables) {
    (void)size;
    bool is_runtime = bytes_hold(extent_of(file), (uintptr_t)&sandbox);
    const void *noted = is_runtime ? images_noted(file, SANDBOX_NOTE_FORMAT) : NULL;
    if (noted)
        *(uintptr_t *)tables = (uintptr_t)noted;
    for (const Elf64_Phdr *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum;
         part++)
        if (part->p_type == PT_GNU_STACK && part->p_flags & PF_X)
            sandbox.stack_protection |= PROT_EXEC;
    return 0;
}

static int add_library(struct dl_phdr_info *file, size_t size, void *data) {
    (void)size;
    const struct library *library = data;
    if (strcmp(images_soname(file), library->soname) != 0)
        return 0;
    if (library->image && sealed.biases[library->image] != file->dlpi_addr)
        stop_starting("%s is loaded, and is not the sandboxed copy of %s that belongs to this "
                      "program; remove it from LD_PRELOAD",
                      file->dlpi_name, library->soname);
    add_code(extent_of(file), true);
    return 0;
}

// The gate looks at the first library before all else.
static void list_code(const struct library *libraries) {
    for (unsigned i = 0; i < sandbox.tables->library_count; i++) {
        dl_iterate_phdr(add_library, (void *)&libraries[i]);
        for (size_t j = 0; i == 0 && j < sizeof leaving_names / sizeof *leaving_names; j++) {
            uintptr_t function = (uintptr_t)dlsym(RTLD_NEXT, leaving_names[j]);
            add_code((struct bytes){function, function + 1}, false);
        }
    }
    uintptr_t own = (uintptr_t)sealed.own_code.start;
    add_code((struct bytes){own, own + sealed.own_code.size}, true);
}

void sandbox_start(void) {
    const struct sandbox_tables *tables = NULL;
    sandbox.stack_protection = PROT_READ | PROT_WRITE;
    dl_iterate_phdr(inspect, (void *)&tables);
    if (!tables)
        stop_starting("the runtime holds no plan for its sandbox; harden the program again");
    sandbox.tables = tables;
    sandbox.facts = (const void *)(tables + 1);
    sandbox.variables = (const void *)(sandbox.facts + tables->fact_count);
    sandbox.entries = (const void *)(sandbox.variables + tables->variable_count);
    list_code((const void *)(sandbox.entries + tables->entry_count));
    shutters_start();
    if (mprotect(&sandbox, sizeof sandbox, PROT_READ) != 0)
        stop_starting("cannot seal the sandbox's settings");
    sandbox_threads_start();
    sandbox_allocator_start();
    void *volatile trial = malloc(1);
    if (!arena_at((uintptr_t)trial))
        stop_starting("another allocator is loaded, so the heap cannot be closed to the sandbox; "
                      "remove it from LD_PRELOAD");
    free(trial);
}
