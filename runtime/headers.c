// Reads the headers and notes of a loaded file.
#include "headers.h"

#include <stdio.h>
#include <string.h>

typedef bool note_test(const Elf64_Nhdr *header, void *data);

static const Elf64_Nhdr *find_note(const struct dl_phdr_info *file, note_test *test, void *data) {
    for (const Elf64_Phdr *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum;
         part++) {
        const char *notes = (const char *)(file->dlpi_addr + part->p_vaddr);
        size_t alignment = part->p_align == 8 ? 8 : 4;
        for (size_t at = 0; part->p_type == PT_NOTE && at + sizeof(Elf64_Nhdr) <= part->p_memsz;) {
            const Elf64_Nhdr *header = (const Elf64_Nhdr *)(notes + at);
            if (test(header, data))
                return header;
            at = padded(at + sizeof *header + header->n_namesz, alignment);
            at = padded(at + header->n_descsz, alignment);
        }
    }
    return NULL;
}

struct parsing {
    bool (*parse)(const char *, void *);
    void *result;
};

static bool is_parsed(const Elf64_Nhdr *header, void *data) {
    const struct parsing *parsing = data;
    return header->n_type == NT_VERSION && header->n_namesz &&
           parsing->parse((const char *)(header + 1), parsing->result);
}

bool images_find_note(const struct dl_phdr_info *file, bool (*parse)(const char *, void *),
                      void *result) {
    return find_note(file, is_parsed, &(struct parsing){parse, result});
}

struct noted {
    const char *format;
    uintptr_t address;
};

static bool parse_address(const char *text, void *result) {
    struct noted *noted = result;
    return sscanf(text, noted->format, &noted->address) == 1;
}

const void *images_noted(const struct dl_phdr_info *file, const char *format) {
    struct noted noted = {.format = format};
    bool is_found = images_find_note(file, parse_address, &noted);
    return is_found ? (const void *)(file->dlpi_addr + noted.address) : NULL;
}

static bool is_build_id(const Elf64_Nhdr *header, void *unused) {
    (void)unused;
    return header->n_type == NT_GNU_BUILD_ID && header->n_namesz == sizeof "GNU" &&
           !strcmp((const char *)(header + 1), "GNU");
}

const void *images_build_id(const struct dl_phdr_info *file, size_t least_size) {
    const Elf64_Nhdr *header = find_note(file, is_build_id, NULL);
    return header && header->n_descsz >= least_size ? (const char *)(header + 1) + sizeof "GNU"
                                                    : NULL;
}

const Elf64_Phdr *images_segment(const struct dl_phdr_info *file, unsigned type,
                                 const void *holding) {
    for (const Elf64_Phdr *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum;
         part++)
        if (part->p_type == type &&
            (!holding || is_within((void *)(file->dlpi_addr + part->p_vaddr), part->p_memsz,
                                   (uintptr_t)holding)))
            return part;
    return NULL;
}

const char *images_soname(const struct dl_phdr_info *file) {
    const Elf64_Phdr *dynamic = images_segment(file, PT_DYNAMIC, NULL);
    const Elf64_Dyn *name = NULL;
    uintptr_t strings = 0;
    for (const Elf64_Dyn *entry = dynamic ? (void *)(file->dlpi_addr + dynamic->p_vaddr) : NULL;
         entry && entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag == DT_SONAME)
            name = entry;
        if (entry->d_tag == DT_STRTAB)
            strings = entry->d_un.d_ptr;
    }
    // The dynamic linker relocates this entry only where it can write to it.
    if (strings < file->dlpi_addr)
        strings += file->dlpi_addr;
    return name ? (const char *)strings + name->d_un.d_val : "";
}
