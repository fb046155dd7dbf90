// The cache of hardware keys. A key passes to another group only when no page carries it, no thread
// holds it, and it is not stale: once open to all, and not yet known to be closed on every thread.
#include "groups.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

// NOLINTBEGIN(bugprone-macro-parentheses): `key` is declared here.
#define EACH_KEY(key, set)                                                                         \
    for (int key = 1; key < KEYS; key++)                                                           \
        if ((set) >> key & 1)
// NOLINTEND(bugprone-macro-parentheses)

uint32_t keys_corrected(uint32_t pkru) {
    EACH_KEY(key, LOAD(book.taken))
    pkru = with_rights(pkru, key, holds.levels[key]);
    return pkru;
}

void keys_refresh(void) {
    uint32_t pkru = read_pkru(), wanted = keys_corrected(pkru);
    for (int key = 1; key < KEYS; key++)
        if ((pkru ^ wanted) >> 2 * key & 3)
            pkey_set(key, wanted >> 2 * key & 3);
}

static bool is_held(int key) {
    for (const struct member *member = book.members; member; member = member->next)
        if (LOAD(member->holds->levels[key]))
            return true;
    return false;
}

static uint64_t last_use(int key) {
    uint64_t last = 0;
    for (const struct member *member = book.members; member; member = member->next)
        if (LOAD(member->holds->last_use[key]) > last)
            last = LOAD(member->holds->last_use[key]);
    return last;
}

static void note_use(size_t key) {
    holds.last_use[key] = book.epoch + ++holds.uses;
}

static void offer(const struct group *group) {
    STORE(book.hints[group->number % HINTS], group->key);
    STORE(book.tags[group->key], tag_of(group->number));
    STORE(book.epoch, book.epoch + (1UL << 32));
    note_use(group->key);
}

int keys_withdraw(struct group *group) {
    if (!group->key)
        return !sealed.book_key && access_held(group) ? EBUSY : 0;
    STORE(book.tags[group->key], 0);
    bool is_ordered = !sealed.quick_mask || members_are_caller() ||
                      syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) == 0;
    if (is_ordered && !is_held(group->key))
        return 0;
    STORE(book.tags[group->key], tag_of(group->number));
    return EBUSY;
}

static void set_common(int key, int rights) {
    if (book.common[key])
        book.stale |= 1U << key;
    book.common[key] = rights & READ_WRITE;
    book.other_bits[key] = ~(3U << 2 * key);
    for (int held = 0; held <= READ_WRITE; held++) {
        int sum = held | book.common[key];
        uint32_t denial = sum & PROT_WRITE ? 0 : sum ? PKEY_DISABLE_WRITE : PKEY_DISABLE_ACCESS;
        STORE(book.denials[key][held], denial << 2 * key);
    }
}

void keys_release(struct group *group) {
    if (!group->key)
        return;
    set_common(group->key, PROT_NONE);
    book.owners[group->key] = NULL;
    group->key = 0;
}

// Leaves the group to page permissions.
static int evict(struct group *group) {
    int key = group->key;
    int error = keys_withdraw(group);
    if (error)
        return error;
    group->key = 0;
    error = regions_apply(group);
    group->key = key;
    if (error)
        regions_apply(group);
    else
        keys_release(group);
    return error;
}

static int unused_key(void) {
    EACH_KEY(key, book.taken & ~book.stale)
    if (!book.owners[key] && key != book.closed_key)
        return key;
    // The book has a key too.
    if (__builtin_popcount(book.taken) + 1U >= sealed.most_keys)
        return 0;
    int key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
    if (key < 0)
        return 0;
    set_common(key, PROT_NONE);
    STORE(book.taken, book.taken | 1U << key);
    return key;
}

static int cleaned_key(enum urgency urgency) {
    EACH_KEY(key, book.stale)
    if (!book.owners[key])
        return broadcast_may_work(urgency) && broadcast() ? key : 0;
    return 0;
}

static int least_recent(unsigned candidates) {
    int oldest = 0;
    EACH_KEY(key, candidates)
    if (book.owners[key] && !is_held(key) && (!oldest || last_use(key) < last_use(oldest)))
        oldest = key;
    return oldest;
}

static int evicted_key(unsigned candidates) {
    int key = cleaned_key(IF_HARMLESS);
    for (int victim; !key && (victim = least_recent(candidates)); candidates &= ~(1U << victim))
        if (evict(book.owners[victim]) == 0)
            key = book.stale >> victim & 1 ? cleaned_key(IF_HARMLESS) : victim;
    return key;
}

static int any_key(void) {
    int key = unused_key();
    key = key ? key : evicted_key(book.taken);
    return key ? key : cleaned_key(AT_ANY_COST);
}

// Every thread gets the group's rights to the key before any page carries it.
static int attach(struct group *group, int key) {
    book.owners[key] = group;
    group->key = key;
    set_common(key, group->rights);
    int error = book.common[key] && !broadcast() ? ETIMEDOUT : regions_apply(group);
    if (error)
        evict(group);
    else
        offer(group);
    return error;
}

int keys_attach(struct group *group) {
    if (group->key) {
        // After a failure, some of the pages may lack the key.
        int error = book.tags[group->key] ? 0 : regions_apply(group);
        if (!error)
            offer(group);
        return error;
    }
    if (group->rights & READ_WRITE && !broadcast_may_work(AT_ANY_COST))
        return ETIMEDOUT;
    int key = any_key();
    return key ? attach(group, key) : EAGAIN;
}

static unsigned shared_keys(void) {
    unsigned keys = book.stale;
    EACH_KEY(key, book.taken)
    keys |= book.common[key] ? 1U << key : 0;
    return keys;
}

// A thread that gets out of reach keeps every shared key from being reused, so some never are.
static bool may_share_another(void) {
    return (unsigned)__builtin_popcount(shared_keys()) < (sealed.most_keys - 1) * 2 / 3;
}

static int key_for_miss(void) {
    int key = may_share_another() ? unused_key() : 0;
    if (key)
        return key;
    book.eviction_credit += sealed.eviction_rate;
    if (book.eviction_credit < 1)
        return 0;
    book.eviction_credit--;
    return evicted_key(may_share_another() ? book.taken : shared_keys());
}

static int protect_uncached(struct group *group) {
    bool wants_key = sealed.book_key && group->rights & READ_WRITE;
    int key = wants_key && broadcast_may_work(IF_HARMLESS) ? key_for_miss() : 0;
    return key && attach(group, key) == 0 ? 0 : regions_apply(group);
}

static int protect_cached(struct group *group, int before) {
    int key = group->key;
    int error = (group->rights ^ before) & PROT_EXEC ? regions_apply(group) : 0;
    note_use(key);
    bool is_settled = book.common[key] == (group->rights & READ_WRITE) && !(book.stale >> key & 1);
    if (error || is_settled)
        return error;
    if ((shared_keys() >> key & 1 || may_share_another()) && broadcast_may_work(IF_HARMLESS)) {
        set_common(key, group->rights);
        if (broadcast())
            return 0;
    }
    error = evict(group);
    if (error != EBUSY)
        return error;
    set_common(key, group->rights);
    return broadcast_may_work(AT_ANY_COST) && broadcast() ? 0 : ETIMEDOUT;
}

static int reserve_closed_key(void) {
    if (!sealed.book_key)
        return ENOTSUP;
    int key = book.closed_key ? book.closed_key : any_key();
    book.closed_key = key;
    return key ? 0 : EAGAIN;
}

static int change(struct group *group, int rights) {
    int before = group->rights;
    group->rights = rights;
    return group->key ? protect_cached(group, before) : protect_uncached(group);
}

static int protect(struct group *group, int rights) {
    int error = group ? members_join() : ENOENT;
    if (!error && rights == PROT_EXEC)
        error = reserve_closed_key();
    if (error)
        return error;
    int before = group->rights;
    error = change(group, rights);
    if (error)
        change(group, before);
    return error;
}

int harden_group_protect(unsigned group, int rights) {
    int error = rights & ~(READ_WRITE | PROT_EXEC) ? EINVAL : book_enter();
    if (rights & PROT_WRITE)
        rights |= PROT_READ;
    return error ? error : book_leave(protect(book_find(group), rights));
}
