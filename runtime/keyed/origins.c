// Leads from checked code back to the instructions that it stands for, which the plan and people
// know.
#include "../headers.h"
#include "../heap.h"
#include "keyed.h"

#include <link.h>

enum { MOST_FILES = 256, RECENT_BITS = 13 };

// As `rewriter/src/checks/mod.rs` writes it. The origins are sorted.
struct checked_image {
    uint32_t copies;
    uint32_t copies_size;
    uint32_t origin_count;
    struct origin {
        uint32_t copy;
        uint32_t original;
    } origins[];
};

static struct file {
    uintptr_t bias;
    struct span copies;
    const struct checked_image *image;
} files[MOST_FILES];
static unsigned file_count;

// Each allocation's walk asks for the same few return addresses. An entry holds a copy and its
// original in one word, so threads need no lock. The same offset in another file has another entry.
static uint64_t recent[1 << RECENT_BITS];
_Static_assert(MOST_FILES <= 1 << RECENT_BITS, "two files would share an entry");

// A checked file is never unloaded.
static int add_file(struct dl_phdr_info *file, size_t size, void *unused) {
    (void)size, (void)unused;
    const struct checked_image *image = images_noted(file, "harden-checks 1 at %lx");
    if (!image || file_count == MOST_FILES)
        return 0;
    for (unsigned i = 0; i < file_count; i++)
        if (files[i].image == image)
            return 0;
    struct span copies = {(const char *)file->dlpi_addr + image->copies, image->copies_size};
    files[file_count] = (struct file){file->dlpi_addr, copies, image};
    __atomic_store_n(&file_count, file_count + 1, __ATOMIC_RELEASE);
    return 0;
}

void origins_add_files(void) {
    dl_iterate_phdr(add_file, NULL);
}

static uint32_t search(const struct checked_image *image, uint32_t copy) {
    uint32_t index = 0;
    for (uint32_t count = image->origin_count; count > 1; count -= count / 2)
        if (image->origins[index + count / 2].copy <= copy)
            index += count / 2;
    return image->origins[index].original;
}

static uint32_t original_of(const struct file *file, uint32_t copy) {
    uint64_t *entry = &recent[(copy * 0x9e3779b1U >> (32 - RECENT_BITS)) ^ (file - files)];
    uint64_t known = __atomic_load_n(entry, __ATOMIC_RELAXED);
    if (known >> 32 != copy) {
        known = (uint64_t)copy << 32 | search(file->image, copy);
        __atomic_store_n(entry, known, __ATOMIC_RELAXED);
    }
    return (uint32_t)known;
}

uintptr_t checked_origin_of(uintptr_t address) {
    unsigned count = __atomic_load_n(&file_count, __ATOMIC_ACQUIRE);
    for (const struct file *file = files; file < files + count; file++)
        if (is_within(file->copies.start, file->copies.size, address))
            return file->bias + original_of(file, address - file->bias);
    return address;
}
