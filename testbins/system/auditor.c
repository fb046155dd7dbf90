// Built with: cc @compile_flags.txt -shared -fPIC auditor.c
// Under LD_AUDIT, it sends every lazy call through the dynamic linker's profiling trampoline.
#include <link.h>
#include <string.h>
#include <unistd.h>

unsigned la_version(unsigned version) {
    return version < LAV_CURRENT ? version : LAV_CURRENT;
}

unsigned la_objopen(struct link_map *file, Lmid_t space, uintptr_t *cookie) {
    (void)file, (void)space, (void)cookie;
    return LA_FLG_BINDTO | LA_FLG_BINDFROM;
}

Elf64_Addr la_x86_64_gnu_pltenter(Elf64_Sym *symbol, unsigned index, uintptr_t *from, uintptr_t *to,
                                  La_x86_64_regs *registers, unsigned *flags, const char *name,
                                  long *frame_size) {
    (void)index, (void)from, (void)to, (void)registers, (void)flags, (void)frame_size;
    static const char fact[] = "audited=1\n";
    if (!strcmp(name, "weigh") && write(STDOUT_FILENO, fact, sizeof fact - 1) < 0)
        _exit(1);
    return symbol->st_value;
}
