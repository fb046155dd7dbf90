// What the library's files share. Unless it says otherwise, a function needs `book_enter` first.
#pragma once

#pragma GCC visibility push(default)
#include "harden.h"
#pragma GCC visibility pop
#include "offsets.h"

#include <errno.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define EXPORT __attribute__((visibility("default")))
#define LOAD(variable) __atomic_load_n(&(variable), __ATOMIC_ACQUIRE)
#define STORE(variable, value) __atomic_store_n(&(variable), value, __ATOMIC_RELEASE)

#pragma GCC visibility push(hidden)

enum { PAGE = 4096, BOOK_CLASSES = 192 };
enum { READ_WRITE = PROT_READ | PROT_WRITE };

// Read-only, except while the library is initialised.
extern struct __attribute__((aligned(PAGE))) sealed {
    uint32_t gate_mask, gate_expected;
    // Begin and end need no lock if PKRU has the `gate_expected` bits under this mask.
    uint32_t quick_mask;
    bool is_ready, has_gate;
    int book_key; // 0 if page permissions do all the work.
    unsigned most_keys, pkru_offset;
    double eviction_rate;
    char *arena;
} sealed;

// One mapping of a group.
struct region {
    struct region *next;
    char *start;
    size_t size;
    // For a heap's chunk:
    size_t object_size, objects, live_objects, first_open_word;
    uint64_t live[];
};

struct group {
    struct group *next;
    struct region *regions;
    unsigned number;
    int rights; // Those of all threads.
    int key;    // 0 if it has none.
};

// What a thread writes in begin and end, and so in ordinary memory.
extern __thread struct holds {
    // Whether it is in `access_refresh`, and whether a broadcast came meanwhile.
    volatile uint8_t is_writing, was_told;
    bool is_quick; // Whether it may begin and end without the lock.
    uint32_t uses;
    // For each key, the rights of each begin in two bits, the innermost lowest.
    uint64_t levels[KEYS];
    uint64_t last_use[KEYS];
    // Without keys, the group that each of the `levels` is for.
    unsigned groups[KEYS];
    struct member *member;
    bool is_exiting;
    volatile bool is_in_book;
} holds;

enum { IDLE, ASKED, ANSWERING, PARKED };

// A thread that the library knows.
struct member {
    struct member *next;
    struct holds *holds;
    pid_t id;
    uint32_t state;
    bool is_examined, sleeps_lightly;
};

// The metadata. It and the arena are writable only between `book_enter` and `book_leave`.
extern struct __attribute__((aligned(PAGE))) book {
    // The `tag_of` each key's group, while begin may use that key without the lock.
    uint64_t tags[KEYS];
    uint32_t other_bits[KEYS], denials[KEYS][READ_WRITE + 1]; // For `with_rights`.
    uint64_t epoch;       // Orders the uses of different threads.
    uint8_t hints[HINTS]; // By a group's number, its likely key.
    uint8_t common[KEYS]; // The rights of all threads.
    struct group *owners[KEYS];
    // Sets of keys: those for groups, and those of them that some thread may still have open.
    unsigned taken, stale;
    int closed_key; // For execute-only groups that have no key of their own.
    double eviction_credit;

    struct member *members;
    uint32_t unanswered, respite;
    bool is_doubted, were_all_members;

    struct group **buckets;
    size_t bucket_count, group_count, arena_used;
    void *free_blocks[BOOK_CLASSES];
} book;

static inline uint64_t tag_of(unsigned group) {
    return (uint64_t)group + 1;
}

static inline uint32_t read_pkru(void) {
    uint32_t value;
    __asm__ volatile("rdpkru" : "=a"(value) : "c"(0) : "rdx", "memory");
    return value;
}

// Gives a key, in a value of PKRU, the rights of a thread with these levels.
static inline uint32_t with_rights(uint32_t pkru, size_t key, uint64_t levels) {
    return (pkru & book.other_bits[key]) | LOAD(book.denials[key][levels & READ_WRITE]);
}

// The kernel starts a signal handler with the book's key closed. So a context that can read the
// book is no handler, and has no saved PKRU beneath it.
static inline bool is_outermost(uint32_t pkru) {
    return (pkru >> 2 * sealed.book_key & 3) == PKEY_DISABLE_WRITE;
}

static inline bool change_state(struct member *member, uint32_t from, uint32_t to) {
    return __atomic_compare_exchange_n(&member->state, &from, to, false, __ATOMIC_SEQ_CST,
                                       __ATOMIC_SEQ_CST);
}

// gate.S
extern const char gates_start[], gates_end[];

// book.c
int book_start(void);
int book_enter(void);
// Returns `result`.
int book_leave(int result);
// Needs no `book_enter`. For a thread that is known not to be in a signal handler.
void book_note_outermost(void);
bool book_caller_is_outermost(void);
void *book_allocate(size_t size);
void book_release(void *block, size_t size);
struct group *book_find(unsigned number);
struct group *book_add(unsigned number);
void book_remove(struct group *group);

// regions.c
struct region *regions_add(struct group *group, size_t size, size_t objects);
int regions_remove(struct group *group, struct region *region);
// Makes the pages agree with the group's key and rights.
int regions_apply(const struct group *group);

// keys.c
int keys_attach(struct group *group);
// Fails if a thread is between a begin and its end.
int keys_withdraw(struct group *group);
void keys_release(struct group *group);
// These two only read the book, and need no lock.
uint32_t keys_corrected(uint32_t pkru);
void keys_refresh(void);

// access.c
int access_begin(struct group *group, int rights);
int access_end(struct group *group);
// Without keys, the rights that begins add to a group.
int access_held(const struct group *group);
void access_drop(struct holds *of);
// `gate.S` jumps to these, without the lock.
int access_begin_locked(unsigned group, int rights);
int access_end_locked(unsigned group);
int access_refresh(void);

// members.c
int members_start(bool must_see_threads);
int members_join(void);
bool members_are_caller(void);
// Forgets the calling thread, unless it is between a begin and its end.
void members_part(void);

// answer.c
void answer_signal(int number, siginfo_t *info, void *untyped);

// broadcast.c
enum urgency { IF_HARMLESS, AT_ANY_COST };
bool broadcast_may_work(enum urgency urgency);
// Whether every thread is now sure to have the rights that the book gives it.
bool broadcast(void);

#pragma GCC visibility pop
