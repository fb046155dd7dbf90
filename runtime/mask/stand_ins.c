// Tells the rest of the runtime where masked code is to go.
#include "loans.h"

#include <dlfcn.h>
#include <string.h>

// clang-format off
#define STAND_INS(X)                                                                               \
    X(memcpy, memmove) X(memmove, memmove) X(mempcpy, mempcpy) X(memset, memset) X(bzero, bzero)   \
    X(explicit_bzero, bzero) X(memcmp, memcmp) X(bcmp, memcmp) X(__memcmpeq, memcmp)               \
    X(memchr, memchr) X(strlen, strlen) X(strnlen, strnlen) X(strcmp, strcmp) X(strncmp, strncmp)  \
    X(strcpy, strcpy) X(stpcpy, stpcpy) X(strncpy, strncpy) X(strchr, strchr) X(strrchr, strrchr)  \
    X(strchrnul, strchrnul) X(__memcpy_chk, memmove_chk) X(__memmove_chk, memmove_chk)             \
    X(__mempcpy_chk, mempcpy_chk) X(__memset_chk, memset_chk) X(__strncpy_chk, strncpy_chk)        \
    X(__explicit_bzero_chk, bzero_chk) X(__strcpy_chk, strcpy_chk) X(__stpcpy_chk, stpcpy_chk)
// clang-format on

#define DECLARE(name, stand_in)                                                                    \
    extern const char code_of_##name[] __asm__("mask_" #stand_in)                                  \
        __attribute__((visibility("hidden")));
STAND_INS(DECLARE)

#define ENTRY(name, stand_in) {#name, code_of_##name},
static const struct stand_in {
    const char *name;
    const void *code;
} stand_ins[] = {STAND_INS(ENTRY)};

void mask_stand_ins_each(void (*add)(void *target, void *stand_in, bool is_masked)) {
    for (size_t i = 0; i < sizeof stand_ins / sizeof *stand_ins; i++) {
        void *target = dlsym(RTLD_NEXT, stand_ins[i].name);
        if (target)
            add(target, (void *)stand_ins[i].code, true);
    }
    add(dlvsym(RTLD_NEXT, "memcpy", OLDEST_VERSION), mask_memmove, true);
    wrappers_each(add);
    prints_each(add);
}

void mask_helpers_link(void **links) {
    memcpy((char *)links + MASK_LINK_COPY, mask_helper_links,
           (mask_helper_links_end - mask_helper_links) * sizeof *links);
}
