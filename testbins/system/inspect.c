// Part of `host.c`'s program.
// Looks at the process's own code, in the simplest way.
#include "host.h"

#include <link.h>
#include <string.h>

struct search {
    const char *name;
    struct segment code;
};

static int find_code(struct dl_phdr_info *file, size_t size, void *data) {
    (void)size;
    struct search *search = data;
    for (int i = 0; strstr(file->dlpi_name, search->name) && i < file->dlpi_phnum; i++) {
        const Elf64_Phdr *part = &file->dlpi_phdr[i];
        uint8_t *start = (uint8_t *)file->dlpi_addr + part->p_vaddr;
        if (part->p_type == PT_LOAD && part->p_flags & PF_X) {
            search->code = (struct segment){file->dlpi_addr, start, start + part->p_memsz};
            return 1;
        }
    }
    return 0;
}

struct segment code_of(const char *name) {
    struct search search = {.name = name};
    REQUIRE(dl_iterate_phdr(find_code, &search));
    return search.code;
}

// Bytes are read through a volatile, or this program might hold the sequences too.
bool is_wrpkru(const uint8_t *at) {
    const volatile uint8_t *bytes = at;
    return bytes[0] == 0x0f && bytes[1] == 0x01 && bytes[2] == 0xef;
}

static bool is_xrstor(const volatile uint8_t *bytes) {
    return bytes[0] == 0x0f && bytes[1] == 0xae && (bytes[2] & 0x38) == 0x28 && bytes[2] < 0xc0;
}

long sequences_in(struct segment code) {
    const uint8_t *end = code.end + -(uintptr_t)code.end % PAGE;
    long count = 0;
    for (const uint8_t *at = code.start - (uintptr_t)code.start % PAGE; at + 3 <= end; at++)
        count += is_wrpkru(at) || is_xrstor(at);
    return count;
}

long mappings_with(const char *text) {
    FILE *maps = fopen("/proc/self/maps", "r");
    REQUIRE(maps);
    long count = 0;
    for (char line[4352]; fgets(line, sizeof line, maps);)
        count += strstr(line, text) != NULL;
    fclose(maps);
    return count;
}

static int count_runtime(struct dl_phdr_info *file, size_t size, void *count) {
    (void)size;
    *(long *)count += strstr(file->dlpi_name, "libharden-rt") != NULL;
    return 0;
}

long runtime_count(void) {
    long count = 0;
    dl_iterate_phdr(count_runtime, &count);
    return count;
}
