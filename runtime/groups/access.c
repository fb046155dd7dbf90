// Begin and end, where `gate.S` cannot do them alone.
#include "groups.h"

#define LIES_AT(type, field, offset)                                                               \
    _Static_assert(offsetof(struct type, field) == (offset), "offsets.h")

LIES_AT(sealed, gate_mask, 0);
LIES_AT(sealed, gate_expected, SEALED_GATE_EXPECTED);
LIES_AT(sealed, quick_mask, SEALED_QUICK_MASK);
LIES_AT(sealed, has_gate, SEALED_HAS_GATE);
LIES_AT(holds, was_told, HOLDS_WAS_TOLD);
LIES_AT(holds, is_quick, HOLDS_IS_QUICK);
LIES_AT(holds, uses, HOLDS_USES);
LIES_AT(holds, levels, HOLDS_LEVELS);
LIES_AT(holds, last_use, HOLDS_LAST_USE);
LIES_AT(book, tags, 0);
LIES_AT(book, other_bits, BOOK_OTHER_BITS);
LIES_AT(book, denials, BOOK_DENIALS);
LIES_AT(book, epoch, BOOK_EPOCH);
LIES_AT(book, hints, BOOK_HINTS);

__thread struct holds holds;

static int slot_of(const struct holds *of, unsigned number) {
    for (int slot = 0; slot < KEYS; slot++)
        if (of->levels[slot] && of->groups[slot] == number)
            return slot;
    return -1;
}

int access_held(const struct group *group) {
    int rights = 0;
    for (const struct member *member = book.members; member; member = member->next) {
        int slot = slot_of(member->holds, group->number);
        rights |= slot < 0 ? 0 : (int)(member->holds->levels[slot] & READ_WRITE);
    }
    return rights;
}

static int set_levels(struct group *group, int slot, uint64_t levels) {
    uint64_t before = holds.levels[slot];
    STORE(holds.levels[slot], levels);
    if (sealed.book_key) {
        pkey_set(slot, with_rights(0, slot, levels) >> 2 * slot);
        return 0;
    }
    int error = regions_apply(group);
    if (error) {
        holds.levels[slot] = before;
        regions_apply(group);
    }
    return error;
}

static int find_slot(struct group *group, int *slot) {
    if (sealed.book_key) {
        int error = keys_attach(group);
        *slot = group->key;
        return error;
    }
    *slot = slot_of(&holds, group->number);
    for (int other = 0; *slot < 0 && other < KEYS; other++)
        if (!holds.levels[other]) {
            holds.groups[other] = group->number;
            *slot = other;
        }
    return *slot < 0 ? EAGAIN : 0;
}

int access_begin(struct group *group, int rights) {
    int slot = 0;
    int error = group ? members_join() : ENOENT;
    if (!error)
        error = find_slot(group, &slot);
    if (!error && holds.levels[slot] >> DEEPEST_LEVEL)
        error = EOVERFLOW;
    return error ? error : set_levels(group, slot, holds.levels[slot] << 2 | rights);
}

int access_end(struct group *group) {
    if (!group)
        return ENOENT;
    int slot = sealed.book_key ? group->key : slot_of(&holds, group->number);
    if (slot < 0 || !holds.levels[slot])
        return EPERM;
    return set_levels(group, slot, holds.levels[slot] >> 2);
}

void access_drop(struct holds *of) {
    for (int slot = 0; slot < KEYS; slot++) {
        bool needs_closing = !sealed.book_key && of->levels[slot];
        of->levels[slot] = 0;
        const struct group *group = needs_closing ? book_find(of->groups[slot]) : NULL;
        if (group)
            regions_apply(group);
    }
}

int access_begin_locked(unsigned group, int rights) {
    int error = !rights || rights & ~READ_WRITE ? EINVAL : book_enter();
    return error ? error : book_leave(access_begin(book_find(group), rights));
}

int access_end_locked(unsigned group) {
    int error = book_enter();
    return error ? error : book_leave(access_end(book_find(group)));
}

// A broadcast that comes between a read and a write of PKRU is undone by the write. This goes
// through pkey_set, which a hardened process checks, so it also stands in for the gate there.
int access_refresh(void) {
    holds.is_writing = true;
    do {
        holds.was_told = false;
        keys_refresh();
    } while (holds.was_told);
    holds.is_writing = false;
    return 0;
}
