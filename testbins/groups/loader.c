// Built with: cc @compile_flags.txt loader.c $(pkg-config --cflags harden)
// Usage: loader LIBRARY. Loads the C library too late for it to stand in front of pthread_create.
#include "checks.h"

#include <dlfcn.h>

int main(int argc, char **argv) {
    EXPECT(argc, 2);
    void *library = dlopen(argv[1], RTLD_NOW);
    EXPECT(!library, false);
    __typeof__(harden_groups_init) *init = dlsym(library, "harden_groups_init");
    EXPECT(init(1, 0, 0), ELIBACC);
    OK(init(1, 0, HARDEN_GROUPS_UNSEEN_THREADS));
    puts("passed");
    return 0;
}
