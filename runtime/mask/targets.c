// The table by which `calls.inc` finds what to run in place of a function. It is open-addressed,
// and a search never wraps round, so it has spare entries at its end. Other threads read it
// meanwhile.
#include "host.h"

#include <dlfcn.h>
#include <sys/mman.h>

enum { SPARE = 1024, REMOVED = 1, MOST_TARGETS = 1 << (32 - TARGET_HASH_SHIFT - 4) };

// A frame in between would be gone when these return again, or would hide their caller's file.
static const char *const called_directly[] = {
    "setjmp",  "_setjmp", "__sigsetjmp", "getcontext", "vfork",
    "__vfork", "dlopen",  "dlmopen",     "dlsym",      "dlvsym",
};

extern const char own_vfork[], mask_refuse_coroutine[];

static size_t target_count(void) {
    return masking.target_mask / sizeof(struct target) + 1 + SPARE;
}

static void set_access(int protection) {
    if (KERNEL(mprotect, masking.targets, target_count() * sizeof(struct target), protection) != 0)
        stop_starting("cannot seal the table of masked functions; raise vm.max_map_count");
}

static struct target *first_place(uintptr_t from) {
    uint32_t offset = (uint32_t)from * TARGET_HASH >> TARGET_HASH_SHIFT & masking.target_mask;
    return masking.targets + offset / sizeof(struct target);
}

static void add(uintptr_t from, intptr_t to) {
    struct target *place = first_place(from);
    while (place->from > REMOVED && place->from != from)
        place++;
    if (place == masking.targets + target_count() - 1)
        stop_starting("the table of masked functions is full; --exclude some modules");
    place->to = to;
    __atomic_store_n(&place->from, from, __ATOMIC_RELEASE);
}

static intptr_t at_level(uintptr_t address, uint8_t level) {
    return (intptr_t) ~(address << 8 | level);
}

static void add_stand_in(void *target, void *stand_in, bool is_masked) {
    add((uintptr_t)target, is_masked ? (intptr_t)stand_in : at_level((uintptr_t)stand_in, 0));
}

static void add_by_name(const char *name, const void *stand_in) {
    void *function = dlsym(RTLD_DEFAULT, name);
    if (function)
        add((uintptr_t)function, (intptr_t)(stand_in ? stand_in : function));
}

void targets_start(size_t expected) {
    size_t count = SPARE;
    while (count < expected + expected / 2 && count < MOST_TARGETS)
        count *= 2;
    masking.target_mask = (count - 1) * sizeof(struct target);
    masking.targets = mmap(NULL, target_count() * sizeof(struct target), PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (masking.targets == MAP_FAILED)
        stop_starting("no memory for the table of masked functions; raise `ulimit -v`");
    for (size_t i = 0; i < sizeof called_directly / sizeof *called_directly; i++)
        add_by_name(called_directly[i], NULL);
    add((uintptr_t)own_vfork, (intptr_t)own_vfork);
    add_by_name("makecontext", mask_refuse_coroutine);
    add_by_name("swapcontext", mask_refuse_coroutine);
    mask_stand_ins_each(add_stand_in);
}

void targets_add(const struct masked_file *file) {
    const struct mask_entry *entry = (const void *)(file->bias + file->image->entries);
    set_access(PROT_READ | PROT_WRITE);
    for (uint32_t left = file->image->entry_count; left; left--, entry++) {
        uintptr_t copy = file->bias + entry->copy;
        add(file->bias + entry->from, entry->level ? at_level(copy, entry->level) : (intptr_t)copy);
    }
    set_access(PROT_READ);
}

void targets_remove(const struct masked_file *file) {
    uintptr_t start = masking.code[file - masking.files].start;
    uintptr_t end = masking.code[file - masking.files].end;
    set_access(PROT_READ | PROT_WRITE);
    for (struct target *each = masking.targets; each < masking.targets + target_count(); each++)
        if (each->from >= start && each->from < end)
            each->from = REMOVED;
    set_access(PROT_READ);
}
