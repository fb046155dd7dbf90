// Opens the module that its argument names, and prints its mappings if the module's `work`
// succeeds. With -DCRYPTO it uses libcrypto first.
#include <dlfcn.h>
#include <openssl/rand.h>

#include "maps.h"

int main(int argc, char **argv) {
#ifdef CRYPTO
    unsigned char bytes[16];
    if (RAND_bytes(bytes, sizeof bytes) != 1)
        return 1;
#endif
    void *module = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
    int (*work)(void) = module ? (int (*)(void))dlsym(module, "work") : NULL;
    if (!work) {
        fprintf(stderr, "cannot load the module: %s\n", dlerror());
        return 1;
    }
    return work() ? print_maps() : 1;
}
