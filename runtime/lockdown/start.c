// Locks the process down, once the rest of the runtime has started.
#include "lockdown.h"

#include "../faults.h"

#include <errno.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>

enum { TRIES = 32 };

// More than any reservation takes, with its masks.
#define ROOM ((uintptr_t)1 << 41)

uintptr_t lockdown_place(void) {
    return WINDOW_START + (random_word() % (WINDOW_END - WINDOW_START - ROOM) & -(uintptr_t)PAGE);
}

char *lockdown_reserve(size_t size, int flags) {
    char *start = MAP_FAILED;
    for (int try = 0; try < TRIES && start == MAP_FAILED; try++)
        start = mmap((void *)lockdown_place(), size, PROT_NONE, flags | MAP_FIXED_NOREPLACE, -1, 0);
    return start;
}

// The kernel opens every key for a frame whose vector state is missing or looks damaged, so all
// that describes the state is put back too.
void lockdown_dispatch(void (*dispatch)(int, siginfo_t *, ucontext_t *, bool), int number,
                       struct signal_frame *frame, bool has_handler) {
    ucontext_t *context = context_of(frame);
    char *vectors = (char *)context->uc_mcontext.fpregs;
    struct _fpx_sw_bytes *described = (void *)(vectors + XSAVE_SOFTWARE_BYTES);
    const struct _fpx_sw_bytes description = *described;
    uint32_t rights = *faults_saved_pkru(frame) & sealed.key_bits;
    dispatch(number, &frame->info, context, has_handler);
    context->uc_mcontext.fpregs = (void *)vectors;
    *described = description;
    *(uint32_t *)(vectors + description.xstate_size) = FP_XSTATE_MAGIC2;
    uint32_t *saved = faults_saved_pkru(frame);
    *saved = (*saved & sealed.other_bits) | rights;
}

void cannot_lock_down(const char *step) {
    stop_starting("%s cannot be locked down: %s failed (%s); run it on Linux " LOCKDOWN_KERNEL
                  " or later where that is allowed, or harden it without --lockdown",
                  program_invocation_short_name, step, strerror(errno));
}

long restrict_with(long number, long first, long second, const void *third) {
    long result = kernel_call(number, first, second, third, 0L, 0L, 0L);
    if (result < 0 && (errno == EACCES || errno == EPERM) &&
        KERNEL(prctl, PR_SET_NO_NEW_PRIVS, 1) == 0)
        result = kernel_call(number, first, second, third, 0L, 0L, 0L);
    return result;
}

static int refuse_writable_code(struct dl_phdr_info *file, size_t size, void *unused) {
    (void)size, (void)unused;
    for (const Elf64_Phdr *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum;
         part++)
        if ((part->p_type == PT_LOAD || part->p_type == PT_GNU_STACK) && part->p_flags & PF_X &&
            part->p_flags & PF_W)
            stop_starting("%s needs writable code or an executable stack, which --lockdown "
                          "forbids; link it without, or harden the program without --lockdown",
                          *file->dlpi_name ? file->dlpi_name : program_invocation_short_name);
    return 0;
}

void lockdown_start(void) {
    if (is_under_tracer())
        return;
    dl_iterate_phdr(refuse_writable_code, NULL);
    // `pages_release` will need it.
    if (KERNEL(madvise, NULL, 0, MADV_DONTNEED_LOCKED) != 0)
        cannot_lock_down("MADV_DONTNEED_LOCKED");
    code_watch();
    proc_close();
    filter_install();
}
