// A thread's answer to a broadcast: a handler edits PKRU in its frame, which the kernel loads on
// return.
#include "groups.h"

#include <gnu/libc-version.h>
#include <linux/futex.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { XSAVE_SOFTWARE_BYTES = 464, XSAVE_PRESENT = 512, XSAVE_PKRU = 1 << 9, SYSCALL_SIZE = 2 };

// Null if the frame has none, as when harden's runtime hides a domain's registers.
static uint32_t *saved_pkru(const ucontext_t *context) {
    char *state = (char *)context->uc_mcontext.fpregs;
    if (!state)
        return NULL;
    const struct _fpx_sw_bytes *layout = (const void *)(state + XSAVE_SOFTWARE_BYTES);
    bool is_there = layout->magic1 == FP_XSTATE_MAGIC1 &&
                    layout->xstate_size > sealed.pkru_offset &&
                    *(const uint64_t *)(state + XSAVE_PRESENT) & XSAVE_PKRU;
    return is_there ? (uint32_t *)(state + sealed.pkru_offset) : NULL;
}

// Other code that is between its RDPKRU and its WRPKRU, as pkey_set or a domain's gate may be, has
// the old value in a register, with the bits of one or two keys changed.
static bool may_write_back(const greg_t *registers, uint32_t pkru) {
    for (int i = REG_R8; i <= REG_RCX; i++)
        if (__builtin_popcountl((uint64_t)registers[i] ^ pkru) <= 4)
            return true;
    return false;
}

static bool update(struct member *member, ucontext_t *context) {
    const greg_t *registers = context->uc_mcontext.gregs;
    // SYSCALL leaves its return address in rcx, and a restart steps back over the instruction.
    greg_t distance = registers[REG_RCX] - registers[REG_RIP];
    if (distance == 0 && registers[REG_RAX] == -EINTR)
        member->sleeps_lightly = true;
    uint32_t *pkru = saved_pkru(context);
    if (!pkru || !is_outermost(*pkru))
        return false;
    uint32_t before = *pkru;
    *pkru = keys_corrected(before);
    holds.was_told = true;
    const char *at = (const char *)registers[REG_RIP];
    bool will_refresh = holds.is_writing || (at >= gates_start && at < gates_end);
    return will_refresh || distance == 0 || distance == SYSCALL_SIZE ||
           !may_write_back(registers, before);
}

// Such a wait holds no timer and touches no memory once it sleeps, so any code can make it.
static bool was_in_endless_wait(const greg_t *registers) {
    int operation = (int)registers[REG_RSI] & FUTEX_CMD_MASK;
    return registers[REG_RCX] - registers[REG_RIP] == SYSCALL_SIZE &&
           registers[REG_RAX] == SYS_futex && !registers[REG_R10] &&
           (operation == FUTEX_WAIT || operation == FUTEX_WAIT_BITSET);
}

// Later versions cancel a thread only if they find it at their own SYSCALL.
static bool can_be_cancelled_anywhere(void) {
    return strverscmp(gnu_get_libc_version(), "2.41") < 0;
}

// Waking a thread costs more than all else. So the handler goes on with the wait itself, and later
// broadcasts pass the thread over: it reads the book when it wakes, before the program runs.
static void park(struct member *member, ucontext_t *context) {
    greg_t *registers = context->uc_mcontext.gregs;
    sigset_t blocked;
    pkey_set(sealed.book_key, PKEY_DISABLE_ACCESS);
    pthread_sigmask(SIG_SETMASK, &context->uc_sigmask, &blocked);
    long result = syscall(SYS_futex, registers[REG_RDI], registers[REG_RSI], registers[REG_RDX],
                          NULL, NULL, registers[REG_R9]);
    // After any other failure, the thread makes the call again.
    if (result == 0 || errno == EINTR) {
        registers[REG_RAX] = result == 0 ? 0 : -EINTR;
        registers[REG_RIP] += SYSCALL_SIZE;
    }
    pthread_sigmask(SIG_SETMASK, &blocked, NULL);
    pkey_set(sealed.book_key, 0);
    change_state(member, PARKED, IDLE);
    uint32_t *pkru = saved_pkru(context);
    if (pkru)
        *pkru = keys_corrected(*pkru);
}

void answer_signal(int number, siginfo_t *info, void *untyped) {
    (void)number, (void)info;
    ucontext_t *context = untyped;
    int error = errno;
    pkey_set(sealed.book_key, 0);
    // The sender holds the lock until this thread has answered, or the question is taken back.
    struct member *member = holds.member;
    if (member && member->holds == &holds && change_state(member, ASKED, ANSWERING)) {
        bool is_sure = update(member, context);
        bool parks = is_sure && !holds.is_in_book &&
                     was_in_endless_wait(context->uc_mcontext.gregs) && can_be_cancelled_anywhere();
        if (!is_sure)
            STORE(book.is_doubted, true);
        STORE(member->state, parks ? PARKED : IDLE);
        if (__atomic_sub_fetch(&book.unanswered, 1, __ATOMIC_ACQ_REL) == 0)
            syscall(SYS_futex, &book.unanswered, FUTEX_WAKE_PRIVATE, 1);
        if (parks)
            park(member, context);
    }
    errno = error;
}
