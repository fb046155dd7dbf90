// What ld.so would do: relocate the runtime, start it, and answer questions about loaded files.
#include "program.h"

#include <asm/prctl.h>
#include <dlfcn.h>
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the linker and the C library chose these names.
extern const Elf64_Ehdr __ehdr_start __attribute__((visibility("hidden")));
extern Elf64_Dyn _DYNAMIC[] __attribute__((visibility("hidden")));

EXPORT __attribute__((section(".data.rel.ro"))) struct program harden_program;
// Unlike the exported name, this one can be used before relocation.
extern struct program program __attribute__((alias("harden_program"), visibility("hidden")));

char **environ;
char *program_invocation_short_name;

// In the order in which they are listed: the program's segments include the runtime's.
enum { RUNTIME, PROGRAM, FILES };
static struct {
    struct dl_phdr_info files[FILES];
    struct link_map maps[FILES];
} loaded __attribute__((section(".data.rel.ro")));

static uintptr_t own_tag(Elf64_Sxword tag) {
    const Elf64_Dyn *entry = _DYNAMIC;
    while (entry->d_tag != DT_NULL && entry->d_tag != tag)
        entry++;
    return entry->d_un.d_val;
}

// The rewriter has filled in the offsets of thread-local variables, and allows no third kind.
static void relocate(char *base) {
    const Elf64_Rela *all = (const void *)(base + own_tag(DT_RELA));
    for (const Elf64_Rela *one = all; one < all + own_tag(DT_RELASZ) / sizeof *one; one++)
        if (ELF64_R_TYPE(one->r_info) == R_X86_64_RELATIVE)
            *(char **)(base + one->r_offset) = base + one->r_addend;
    __asm__ volatile("" ::: "memory");
}

static void describe_files(char *base, char **environment) {
    loaded.files[RUNTIME] =
        (struct dl_phdr_info){.dlpi_addr = (uintptr_t)base,
                              .dlpi_name = "/proc/self/exe",
                              .dlpi_phdr = (void *)(base + __ehdr_start.e_phoff),
                              .dlpi_phnum = __ehdr_start.e_phnum};
    struct dl_phdr_info *file = &loaded.files[PROGRAM];
    file->dlpi_addr = (uintptr_t)base - program.runtime_address;
    file->dlpi_name = program_invocation_short_name;
    while (*environment)
        environment++;
    // A set-uid program has dropped variables by now, and each has left a null pointer.
    while (!*environment)
        environment++;
    for (const Elf64_auxv_t *entry = (void *)environment; entry->a_type != AT_NULL; entry++) {
        if (entry->a_type == AT_PHDR)
            file->dlpi_phdr = (const void *)entry->a_un.a_val;
        if (entry->a_type == AT_PHNUM)
            file->dlpi_phnum = entry->a_un.a_val;
    }
    for (int i = 0; i < FILES; i++)
        loaded.maps[i].l_addr = loaded.files[i].dlpi_addr;
}

static const Elf64_Phdr *find_part(const struct dl_phdr_info *file, unsigned type) {
    for (unsigned i = 0; i < file->dlpi_phnum; i++)
        if (file->dlpi_phdr[i].p_type == type)
            return &file->dlpi_phdr[i];
    return NULL;
}

static void seal(char *base) {
    const Elf64_Phdr *relro = find_part(&loaded.files[RUNTIME], PT_GNU_RELRO);
    size_t start = relro->p_vaddr / PAGE * PAGE;
    size_t end = (relro->p_vaddr + relro->p_memsz) / PAGE * PAGE;
    if (mprotect(base + start, end - start, PROT_READ) != 0)
        stop_starting("cannot seal the runtime's links to the program");
}

// A stub may run before the C library has set a thread pointer.
void *program_prepare(void) {
    relocate((char *)&__ehdr_start);
    KERNEL(arch_prctl, ARCH_SET_FS, (char *)&program.no_level - program.no_level_offset);
    return program_function("_start");
}

// The hook on `__libc_init_first`: the program is relocated and has its thread-local memory, and
// none of its constructors has run.
EXPORT void harden_start(int count, char **arguments, char **environment) {
    char *base = (char *)&__ehdr_start;
    environ = environment;
    char *path = count > 0 ? arguments[0] : "";
    program_invocation_short_name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
    describe_files(base, environment);
    program.is_started = true;
    seal(base);
    void (**constructors)(void) = (void *)(base + own_tag(DT_INIT_ARRAY));
    for (size_t i = 0; i < own_tag(DT_INIT_ARRAYSZ) / sizeof *constructors; i++)
        constructors[i]();
    ORIGINAL_AS("__libc_init_first", harden_start)(count, arguments, environment);
}

int *__errno_location(void) {
    return (int *)((char *)__builtin_thread_pointer() + program.errno_offset);
}

void *program_function(const char *name) {
    for (unsigned i = 0; i < MOST_FUNCTIONS; i++)
        if (!strcmp(program.functions[i].name, name))
            return (char *)&__ehdr_start + program.functions[i].distance;
    return NULL;
}

void *dlsym(void *handle, const char *name) {
    (void)handle;
    void *function = program_function(name);
    return function ? function : kernel_function(name);
}

void *dlopen(const char *name, int flags) {
    (void)name, (void)flags;
    return NULL;
}

int dl_iterate_phdr(int (*visit)(struct dl_phdr_info *, size_t, void *), void *argument) {
    int result = 0;
    for (int i = 0; i < FILES && !result; i++) {
        struct dl_phdr_info file = loaded.files[i];
        result = visit(&file, offsetof(struct dl_phdr_info, dlpi_adds), argument);
    }
    return result;
}

static int file_at(const void *address) {
    for (int i = 0; i < FILES; i++) {
        const struct dl_phdr_info *file = &loaded.files[i];
        for (const Elf64_Phdr *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum;
             part++)
            if (part->p_type == PT_LOAD && is_within((void *)(file->dlpi_addr + part->p_vaddr),
                                                     part->p_memsz, (uintptr_t)address))
                return i;
    }
    return FILES;
}

int dladdr1(const void *address, Dl_info *info, void **map, int flags) {
    (void)flags;
    int index = file_at(address);
    if (index == FILES)
        return 0;
    const struct dl_phdr_info *file = &loaded.files[index];
    *info = (Dl_info){.dli_fname = file->dlpi_name, .dli_fbase = (void *)file->dlpi_phdr};
    *map = &loaded.maps[index];
    return 1;
}

int dladdr(const void *address, Dl_info *info) {
    void *map;
    return dladdr1(address, info, &map, RTLD_DL_LINKMAP);
}

// The program's index of unwind entries lists the runtime's frames too.
int _dl_find_object(void *address, struct dl_find_object *found) {
    const struct dl_phdr_info *file = &loaded.files[PROGRAM];
    const Elf64_Phdr *index = find_part(file, PT_GNU_EH_FRAME);
    int holder = file_at(address);
    if (!index || holder == FILES)
        return -1;
    *found = (struct dl_find_object){.dlfo_link_map = &loaded.maps[holder],
                                     .dlfo_eh_frame = (void *)(file->dlpi_addr + index->p_vaddr)};
    return 0;
}
// NOLINTEND(bugprone-reserved-identifier)

// The rewriter's last pass has already been over the C library in this file.
void system_start(void) {
}

// A stream's buffer comes from the hooked `malloc`, and is protected as any other object is.
void system_input_start(void) {
}
