// Initialisation, and the meaning of each error.
#include "groups.h"

#include <cpuid.h>
#include <dlfcn.h>
#include <linux/membarrier.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { USUAL_KEYS = 12, FEWEST_KEYS = 3, XSAVE_LEAF = 0xd, XSAVE_PKRU = 9 };
enum { FLAGS = HARDEN_GROUPS_FALLBACK | HARDEN_GROUPS_PAGES | HARDEN_GROUPS_UNSEEN_THREADS };

// No value has this bit under an empty mask, so the gate traps.
struct sealed sealed = {.gate_expected = 1};

__attribute__((constructor)) static int seal(void) {
    return mprotect(&sealed, sizeof sealed, PROT_READ) == 0 ? 0 : ENOMEM;
}

static void prepare_keys(void) {
    unsigned size, flags, unused;
    __cpuid_count(XSAVE_LEAF, XSAVE_PKRU, size, sealed.pkru_offset, flags, unused);
    uint32_t book_bits = 3U << 2 * sealed.book_key;
    sealed.gate_expected = (uint32_t)PKEY_DISABLE_WRITE << 2 * sealed.book_key;
    bool is_hardened = dlsym(RTLD_DEFAULT, "harden_malloc");
    sealed.has_gate = !is_hardened;
    sealed.gate_mask = is_hardened ? 0 : book_bits;
    if (syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0)
        sealed.quick_mask = book_bits;
}

static int start(double eviction_rate, unsigned keys, unsigned flags) {
    int key = flags & HARDEN_GROUPS_PAGES ? -1 : pkey_alloc(0, PKEY_DISABLE_WRITE);
    if (key < 0 && !(flags & (HARDEN_GROUPS_FALLBACK | HARDEN_GROUPS_PAGES)))
        return ENOTSUP;
    sealed.book_key = key < 0 ? 0 : key;
    sealed.eviction_rate = eviction_rate;
    sealed.most_keys = keys ? keys : USUAL_KEYS;
    int error = members_start(key > 0 && !(flags & HARDEN_GROUPS_UNSEEN_THREADS));
    if (!error)
        error = book_start();
    if (key > 0 && error) {
        pkey_set(key, PKEY_DISABLE_ACCESS);
        pkey_free(key);
    } else if (key > 0) {
        prepare_keys();
    }
    STORE(sealed.is_ready, !error);
    return error;
}

int harden_groups_init(double eviction_rate, unsigned keys, unsigned flags) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    if (!(eviction_rate >= 0 && eviction_rate <= 1) || (keys && keys < FEWEST_KEYS) ||
        keys >= KEYS || flags & ~FLAGS)
        return EINVAL;
    pthread_mutex_lock(&mutex);
    int error = sealed.is_ready ? EEXIST : 0;
    if (!error) {
        error = mprotect(&sealed, sizeof sealed, READ_WRITE) ? ENOMEM
                                                             : start(eviction_rate, keys, flags);
        int unsealed = seal();
        error = error ? error : unsealed;
    }
    pthread_mutex_unlock(&mutex);
    if (!error)
        error = book_enter();
    return error ? error : book_leave(members_join());
}

const char *harden_groups_strerror(int error) {
    // NOLINTBEGIN(bugprone-suspicious-missing-comma): long messages take two lines.
    static const char *const messages[] = {
        [0] = "no error",
        [ENXIO] = "the library is not initialised; call harden_groups_init first",
        [EEXIST] = "the library is already initialised",
        [ENOTSUP] = "protection keys are needed, and there are none to spare; for all but "
                    "execute-only groups, HARDEN_GROUPS_FALLBACK does without",
        [ELIBACC] = "the library cannot see threads start; link the program itself with -lharden, "
                    "or see HARDEN_GROUPS_UNSEEN_THREADS",
        [EINVAL] = "an argument is out of range or null; see harden.h",
        [ENOENT] = "no such group; make it with harden_group_map",
        [EPERM] = "an end without a begin of that group in this thread",
        [EOVERFLOW] = "too many nested begins of one group; end some",
        [EAGAIN] = "all keys are held; try again after an end",
        [EBUSY] = "a thread is between a begin and an end of the group; end it first",
        [ETIMEDOUT] = "a thread could not be given its rights, and page permissions cannot stand "
                      "in during a begin; try again, and leave SIGRTMAX-1 unblocked",
        [EALREADY] = "the object is already free",
        [EFAULT] = "the address is not that of a live object of this group",
        [EDEADLK] = "called from a signal handler that interrupted the library; try after it",
        [EACCES] = "the system forbids these page permissions; allow writable code",
        [ENOMEM] = "out of memory or of mappings; free some, or raise vm.max_map_count",
    };
    // NOLINTEND(bugprone-suspicious-missing-comma)
    bool is_known = (size_t)error < sizeof messages / sizeof *messages && messages[error];
    return is_known ? messages[error] : "not an error of this library";
}
