// Built with: cc @compile_flags.txt -shared -fPIC -Wl,-z,initfirst take_keys.c
// Preloaded, it leaves no protection key for the runtime, which must then refuse to start.
#include <sys/mman.h>

__attribute__((constructor)) static void take_keys(void) {
    while (pkey_alloc(0, 0) >= 0)
        continue;
}
