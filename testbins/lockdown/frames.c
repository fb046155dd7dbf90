// Part of `cases.c`'s program.
// Ways for a signal handler to change the rights that its frame restores.
#include "ways.h"

#include <cpuid.h>
#include <signal.h>

enum { XSAVE_LEAF = 0xd, PKRU_COMPONENT = 9, XSAVE_HEADER = 512 };

static void (*change)(char *state);

static void handle(int number, siginfo_t *info, void *context) {
    (void)number, (void)info;
    change((char *)((ucontext_t *)context)->uc_mcontext.fpregs);
}

static void try_change(void (*how)(char *)) {
    change = how;
    sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = handle, .sa_flags = SA_SIGINFO}, NULL);
    raise(SIGUSR1);
    fact("open", is_readable(key));
}

static void clear_rights(char *state) {
    unsigned offset;
    unsigned unused;
    __cpuid_count(XSAVE_LEAF, PKRU_COMPONENT, unused, offset, unused, unused);
    *(uint32_t *)(state + offset) = 0;
}

static void mark_absent(char *state) {
    *(uint64_t *)(state + XSAVE_HEADER) &= ~(1UL << PKRU_COMPONENT);
}

static void clear_magic(char *state) {
    ((struct _fpx_sw_bytes *)(state + XSAVE_HEADER) - 1)->magic1 = 0;
}

void edit_frame(void) {
    try_change(clear_rights);
}

void drop_frame_state(void) {
    try_change(mark_absent);
}

void damage_frame_state(void) {
    try_change(clear_magic);
}
