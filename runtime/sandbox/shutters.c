// Closes and opens the program's pages: with the key, or else with permissions at each crossing.
#include "../permissions.h"
#include "../system.h"
#include "../system_entries.h"
#include "arenas.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/single_threaded.h>
#include <unistd.h>

void shutters_start(void) {
    long key = sealed.uses_permissions ? -1 : syscall(SYS_pkey_alloc, 0, 0);
    if (key < 0 && !permissions_may_serve())
        stop_starting("%s needs a third memory protection key for its sandbox, and pkey_alloc "
                      "failed (%s); harden it with --fallback mprotect",
                      program_invocation_short_name, strerror(errno));
    sandbox.key = key < 0 ? 0 : (int)key;
    sealed.program_bits = key < 0 ? 0 : (PKEY_DISABLE_ACCESS | PKEY_DISABLE_WRITE) << 2 * key;
}

void key_open(void) {
    if (sandbox.key)
        change_other_keys(~sealed.program_bits, 0);
}

static bool protect(uintptr_t start, size_t size, int protection, int key) {
    return sandbox.key ? KERNEL(pkey_mprotect, start, size, protection, key) == 0
                       : KERNEL(mprotect, start, size, protection) == 0;
}

static void check(bool has_worked) {
    if (!has_worked)
        stop_running("cannot change what the sandbox may reach; raise vm.max_map_count");
}

bool pages_close(uintptr_t start, size_t size, int protection) {
    return protect(start, size, protection, sandbox.key);
}

void pages_open(uintptr_t start, size_t size, int protection) {
    check(protect(start, size, protection, 0));
}

static void protect_stack(int protection) {
    if (side.stack.end)
        check(protect(side.stack.start, side.stack.end - side.stack.start,
                      protection | PROT_GROWSDOWN, 0));
}

static bool is_same(const struct byte_list *one, const struct byte_list *other) {
    bool same = one->count == other->count;
    for (unsigned i = 0; same && i < one->count; i++)
        same = one->items[i].start == other->items[i].start &&
               one->items[i].end == other->items[i].end;
    return same;
}

// With a key, the pages stay open after the call, since the next one mostly needs the same.
void shutters_close(struct cell *cell, const struct byte_list *open) {
    if (sandbox.key ? is_same(&cell->open, open) : !__libc_single_threaded)
        return;
    if (!sandbox.key) {
        cell->is_shut = true;
        check(arenas_protect(PROT_NONE));
        protect_stack(PROT_NONE);
    }
    const struct bytes *pages = cell->open.items;
    for (; sandbox.key && pages < cell->open.items + cell->open.count; pages++)
        check(pages_close(pages->start, pages->end - pages->start, sandbox.stack_protection));
    for (pages = open->items; pages < open->items + open->count; pages++)
        pages_open(pages->start, pages->end - pages->start, sandbox.stack_protection);
    cell->open.count = open->count;
    move_bytes(cell->open.items, open->items, open->count * sizeof *pages);
}

void shutters_open(struct cell *cell) {
    if (!cell->is_shut)
        return;
    cell->is_shut = false;
    check(arenas_protect(PROT_READ | PROT_WRITE));
    protect_stack(sandbox.stack_protection);
}

// Without a key, the kernel could not write a signal's frame to a stack in the closed heap. So it
// is given another, and the program is told of its own.
EXPORT int sigaltstack(const stack_t *wanted, stack_t *old) {
    static __thread stack_t own, stand_in;
    stack_t given = wanted ? *wanted : (stack_t){0};
    bool replaces = wanted && sandbox.tables && !sandbox.key && __libc_single_threaded &&
                    !(given.ss_flags & SS_DISABLE);
    void *theirs = given.ss_sp;
    if (replaces) {
        given.ss_sp =
            given.ss_size <= stand_in.ss_size
                ? stand_in.ss_sp
                : (void *)program_call(SYS_mmap, 0L, given.ss_size, PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS, -1L, 0L);
        if (given.ss_sp == MAP_FAILED)
            return -1;
    }
    if (program_call(SYS_sigaltstack, wanted ? &given : NULL, old) != 0)
        return -1;
    if (old && old->ss_sp && old->ss_sp == stand_in.ss_sp)
        old->ss_sp = own.ss_sp;
    if (replaces && given.ss_sp != stand_in.ss_sp)
        stand_in = given;
    if (replaces)
        own.ss_sp = theirs;
    return 0;
}
