// Finds the plan and the domain's libraries among the loaded files, and connects them to the gate.
#include "headers.h"
#include "heap.h"
#include "own.h"
#include "permissions.h"
#include "places.h"
#include "sandbox/hooks.h"

#include <gnu/libc-version.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

struct note {
    char plan_id[PLAN_ID_SIZE + 1];
    unsigned image;
    uintptr_t address;
};

static struct note own_note;

static bool parse_note(const char *text, void *result) {
    struct note *note = result;
    return sscanf(text, NOTE_FORMAT, note->plan_id, &note->image, &note->address) == 3;
}

static bool read_note(const struct dl_phdr_info *file, struct note *note) {
    return images_find_note(file, parse_note, note);
}

static int find_tables(struct dl_phdr_info *file, size_t size, void *unused) {
    (void)size, (void)unused;
    if (!images_segment(file, PT_LOAD, &sealed))
        return 0;
    if (!read_note(file, &own_note))
        stop_starting("%s holds no plan; harden the program again", file->dlpi_name);
    sealed.tables = (const struct tables *)(file->dlpi_addr + own_note.address);
    return 1;
}

static const struct table_pages *secret_globals(void) {
    return (const void *)(sealed.gates + sealed.tables->gate_count);
}

static char *start_of(const struct table_pages *pages) {
    return (char *)sealed.biases[pages->image] + pages->address;
}

static void protect_globals(unsigned image, const char *name) {
    const struct table_pages *all = secret_globals();
    for (const struct table_pages *pages = all; pages < all + sealed.tables->pages_count; pages++) {
        if (pages->image != image)
            continue;
        if (!pages_protect(CONNECTION, start_of(pages), pages->size))
            stop_starting("cannot protect the globals of %s", name);
        pages_lock(start_of(pages), pages->size);
        remember_protected(start_of(pages), pages->size);
    }
}

static void link_image(const struct dl_phdr_info *file, const struct note *note) {
    struct links *links = (struct links *)(file->dlpi_addr + note->address);
    if (note->address && links->gate)
        return;
    sealed.biases[note->image] = file->dlpi_addr;
    unsigned own = note->image - sealed.tables->image_count;
    if (own < sealed.own->file_count)
        sealed.own_sizes[own] = own_file(note->image)->size;
    protect_globals(note->image, file->dlpi_name);
    if (!note->address)
        return;
    links->own_gate = own_gate;
    links->level_offset = (char *)&thread.level - (char *)__builtin_thread_pointer();
    links->gate = harden_gate;
    if (permissions_may_serve())
        memcpy(links->setters, level_setters, sizeof links->setters);
    if (sandbox_link)
        sandbox_link(note->image, links);
    memcpy(links->pkru, &sealed, sizeof links->pkru);
    if (mprotect(links, PAGE, PROT_READ) != 0)
        stop_starting("cannot seal the gates of %s", file->dlpi_name);
}

static void link_library(const struct dl_phdr_info *file, unsigned image) {
    struct note note;
    if (!read_note(file, &note) || note.image != image || sealed.biases[image] ||
        strcmp(note.plan_id, own_note.plan_id) != 0)
        stop_starting("%s is loaded, and is not the protected copy of %s that belongs to this "
                      "program; remove it from LD_PRELOAD, or harden the program that loads it",
                      file->dlpi_name, sealed.images[image].soname);
    link_image(file, &note);
}

static void find_code(const struct dl_phdr_info *file, const void *holding, struct span *code) {
    const Elf64_Phdr *part = images_segment(file, PT_LOAD, holding);
    if (part)
        *code = (struct span){(const char *)file->dlpi_addr + part->p_vaddr, part->p_memsz};
}

static int link_own_file(struct dl_phdr_info *file, size_t size, void *unused) {
    (void)size, (void)unused;
    struct note note;
    if (read_note(file, &note) && note.image >= sealed.tables->image_count &&
        note.image < MOST_IMAGES && !strcmp(note.plan_id, own_note.plan_id))
        link_image(file, &note);
    return 0;
}

// Until then, the stubs of a module lead straight on, so its constructors run without gates.
void images_link_modules(void) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&mutex);
    if (mprotect(&sealed, sizeof sealed, PROT_READ | PROT_WRITE) != 0)
        stop_running("cannot connect a module to the runtime");
    if (IS_MASKED)
        mask_link_files();
#ifdef KEYED
    origins_add_files();
#endif
    dl_iterate_phdr(link_own_file, NULL);
    mprotect(&sealed, sizeof sealed, PROT_READ);
    pthread_mutex_unlock(&mutex);
}

bool images_module(unsigned number, const char **stock_path, const char **name) {
    for (unsigned i = 0; sealed.own && i < sealed.own->file_count; i++) {
        const struct own_file *file = own_file(sealed.tables->image_count + i);
        *stock_path = sealed.own_names + file->stock_path;
        *name = sealed.own_names + file->name;
        if (**stock_path && !number--)
            return true;
    }
    return false;
}

static int find_images(struct dl_phdr_info *file, size_t size, void *unused) {
    const char *soname = images_soname(file);
    for (unsigned image = 1; image < sealed.tables->image_count; image++)
        if (!strcmp(soname, sealed.images[image].soname))
            link_library(file, image);
    link_own_file(file, size, unused);
    find_code(file, harden_gate, &sealed.own_code);
    find_code(file, gnu_get_libc_version, &sealed.c_library);
    return 0;
}

static const struct table_shortcut *shortcuts(void) {
    return (const void *)(secret_globals() + sealed.tables->pages_count);
}

void images_lock_globals(void) {
    for (unsigned i = 0; i < sealed.tables->pages_count; i++)
        pages_lock(start_of(&secret_globals()[i]), secret_globals()[i].size);
}

static bool touches_globals(unsigned image, uintptr_t start, size_t size) {
    for (unsigned i = 0; i < sealed.tables->pages_count; i++) {
        const struct table_pages *pages = &secret_globals()[i];
        if (is_within(start_of(pages) - size + 1, pages->size + size - 1, start) &&
            pages->image == image)
            return true;
    }
    return false;
}

void *images_lend(void *bytes, size_t size) {
    uintptr_t start = is_alias(bytes) ? mask_variable_home((uintptr_t)bytes) : (uintptr_t)bytes;
    unsigned image = library_at(start);
    if (!image || (!is_alias(bytes) && !touches_globals(image, start, size)))
        return bytes;
    size_t left = sealed.biases[image] + sealed.images[image].size - start;
    size = size < left ? size : left;
    while (is_alias(bytes) && !mask_alias_of((uintptr_t)bytes + size - 1))
        size--;
    return copy_bytes(sealed.lent_globals + place_of(start), bytes, size);
}

static void map_lent_globals(void) {
    const struct table_image *last = &sealed.images[sealed.tables->image_count - 1];
    sealed.lent_globals = mmap(NULL, last->first_place + last->size, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (sealed.lent_globals == MAP_FAILED)
        stop_starting("cannot reserve address space for protected memory; raise `ulimit -v`");
    madvise(sealed.lent_globals, last->first_place + last->size, MADV_NOHUGEPAGE);
}

static void set_relro(const struct dl_phdr_info *file, int protection) {
    const Elf64_Phdr *relro = images_segment(file, PT_GNU_RELRO, NULL);
    if (!relro)
        return;
    // The same pages as the dynamic linker protects.
    uintptr_t start = (file->dlpi_addr + relro->p_vaddr) / PAGE * PAGE;
    uintptr_t end = (file->dlpi_addr + relro->p_vaddr + relro->p_memsz) / PAGE * PAGE;
    if (mprotect((void *)start, end - start, protection) != 0)
        stop_starting("cannot bind the calls of %s", file->dlpi_name);
}

// A slot that is still unbound, or that another file has interposed, is left as it is.
static int take_shortcuts(struct dl_phdr_info *file, size_t size, void *unused) {
    (void)size, (void)unused;
    const struct table_shortcut *all = shortcuts();
    bool writable = false;
    for (const struct table_shortcut *one = all; one < all + sealed.tables->shortcut_count; one++) {
        uintptr_t *slot = (uintptr_t *)(file->dlpi_addr + one->slot);
        uintptr_t callee = sealed.biases[one->callee_image];
        if (sealed.biases[one->image] != file->dlpi_addr || *slot != callee + one->stub)
            continue;
        if (!writable)
            set_relro(file, PROT_READ | PROT_WRITE);
        writable = true;
        *slot = callee + one->function;
    }
    if (writable)
        set_relro(file, PROT_READ);
    return 0;
}

// Returns what follows the tree.
static const void *read_tree(struct tree *tree, const void *start, struct table_tree sizes) {
    tree->index = start;
    tree->edges = (const void *)(tree->index + sizes.index_size);
    return tree->edges + sizes.edge_count;
}

static void read_own_tables(const struct own_tables *own) {
    enum { EDGES_OF_AN_EMPTY_TREE = 2 };
    sealed.own = own;
    const struct own_file *files = (const void *)(own + 1);
    sealed.own_permits = read_tree(&sealed.own_tree, files + own->file_count, own->tree);
    sealed.own_names = (const char *)(sealed.own_permits + own->permit_count);
    if (own->tree.edge_count == EDGES_OF_AN_EMPTY_TREE)
        sealed.own_tree.edges = NULL;
}

static void read_tables(const struct tables *tables) {
    sealed.images = (const struct table_image *)(tables + 1);
    const void *next = sealed.images + tables->image_count + 1;
    for (enum domain domain = 0; domain < DOMAINS; domain++)
        next = read_tree(&sealed.trees[domain], next, tables->trees[domain]);
    sealed.gates = next;
    sealed.gate_count = tables->gate_count;
    sealed.permits = (const void *)(shortcuts() + tables->shortcut_count);
    const char *log_name = (const char *)(sealed.permits + tables->permit_count);
    if (tables->log_name_size)
        sealed.log_name = log_name;
    read_own_tables((const void *)(log_name + padded(tables->log_name_size, sizeof(uint32_t))));
}

void images_start(void) {
    dl_iterate_phdr(find_tables, NULL);
    const struct tables *tables = sealed.tables;
    read_tables(tables);
    sealed.biases[0] = (uintptr_t)run_service;

    dl_iterate_phdr(find_images, NULL);
    for (unsigned image = 1; image < tables->image_count; image++)
        if (!sealed.biases[image])
            stop_starting("%s is not loaded; run the hardened program, not one of its libraries",
                          sealed.images[image].soname);
    dl_iterate_phdr(take_shortcuts, NULL);
    if ((IS_MASKED || tables->pages_count) && tables->image_count > 1)
        map_lent_globals();
}
