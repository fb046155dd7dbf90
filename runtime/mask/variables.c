// Moves a file's secret variables to masked memory, and closes the pages where they were.
#include "../heap.h"
#include "host.h"

#include <sys/mman.h>

static struct moved_variables *ranges_end(void) {
    return masking.variables + masking.variable_count;
}

static uintptr_t alias_for_home(uintptr_t address) {
    for (struct moved_variables *range = masking.variables; range < ranges_end(); range++)
        if (is_within(range->home.start, range->home.size, address))
            return (uintptr_t)alias_of(range->shares) + (address - (uintptr_t)range->home.start);
    return 0;
}

uintptr_t mask_variable_home(uintptr_t alias) {
    for (struct moved_variables *range = masking.variables; range < ranges_end(); range++)
        if (is_within(alias_of(range->shares), range->home.size, alias))
            return (uintptr_t)range->home.start + (alias - (uintptr_t)alias_of(range->shares));
    return alias;
}

uintptr_t mask_alias_of(uintptr_t address) {
    if (!is_alias((void *)address))
        return alias_for_home(address);
    void *real = real_of((void *)address);
    bool is_masked = heap_holds(real) || is_on_protected_stack((uintptr_t)real) ||
                     mask_variable_home(address) != address;
    return is_masked && !((uintptr_t)real & STRIPE) ? address : 0;
}

// As the dynamic linker left it.
static int protection_of(const struct dl_phdr_info *file, uintptr_t page) {
    int protection = 0;
    for (const Elf64_Phdr *part = file->dlpi_phdr; part < file->dlpi_phdr + file->dlpi_phnum;
         part++) {
        uintptr_t start = (file->dlpi_addr + part->p_vaddr) / PAGE * PAGE;
        uintptr_t end = file->dlpi_addr + part->p_vaddr + part->p_memsz;
        if (part->p_type == PT_GNU_RELRO && page >= start && page + PAGE <= end)
            return PROT_READ;
        if (part->p_type == PT_LOAD && page >= start && page < end)
            protection = PROT_READ | (part->p_flags & PF_W ? PROT_WRITE : 0) |
                         (part->p_flags & PF_X ? PROT_EXEC : 0);
    }
    return protection;
}

static void write_word(const struct dl_phdr_info *file, uintptr_t at, uintptr_t value) {
    for (size_t done = 0; done < sizeof value;) {
        uintptr_t page = (at + done) / PAGE * PAGE;
        int protection = protection_of(file, page);
        if (!(protection & PROT_WRITE) && KERNEL(mprotect, page, PAGE, PROT_READ | PROT_WRITE) != 0)
            stop_starting("cannot point to the masked variables of %s", file->dlpi_name);
        for (; done < sizeof value && at + done < page + PAGE; done++)
            ((uint8_t *)at)[done] = value >> 8 * done;
        if (!(protection & PROT_WRITE))
            KERNEL(mprotect, page, PAGE, protection);
    }
}

static bool is_zero(const char *page) {
    uint64_t bits = 0;
    for (size_t i = 0; i < PAGE / sizeof bits; i++)
        bits |= ((const volatile uint64_t *)page)[i];
    return !bits;
}

// The key comes last, since this thread may have it closed.
static bool move_bytes(const struct moved_variables *range) {
    size_t size = range->home.size;
    if (KERNEL(mprotect, range->shares, size, PROT_READ | PROT_WRITE) != 0 ||
        KERNEL(mprotect, range->shares + STRIPE, size + PAGE, PROT_READ | PROT_WRITE) != 0)
        return false;
    for (size_t at = 0; at < size; at += PAGE)
        if (!is_zero(range->home.start + at))
            copy_bytes(alias_of(range->shares + at), range->home.start + at, PAGE);
    pages_release((void *)range->home.start, size);
    bool is_keyed = shares_protect(CONNECTION, range->shares, size);
    shares_lock(range->shares, size);
    return is_keyed;
}

static struct moved_variables *free_range(const char *name) {
    for (struct moved_variables *range = masking.variables; range < ranges_end(); range++)
        if (!range->home.size)
            return range;
    if (masking.variable_count == MOST_VARIABLE_RANGES)
        stop_starting("%s has too many masked variables; mark some with --public", name);
    return &masking.variables[masking.variable_count++];
}

void variables_move(const struct dl_phdr_info *file, const struct mask_image *image) {
    uintptr_t bias = file->dlpi_addr;
    const struct mask_variables *all = (const void *)(bias + image->variables);
    for (const struct mask_variables *one = all; one < all + image->variable_count; one++) {
        if (!shares_fit(NULL, one->size))
            stop_starting("%s has a variable too large to mask; harden without --mask",
                          file->dlpi_name);
        struct moved_variables *range = free_range(file->dlpi_name);
        range->shares = planes_reserve(one->size + PAGE);
        range->home = (struct span){(const char *)bias + one->start, one->size};
        write_word(file, bias + one->slot, (uintptr_t)alias_of(range->shares));
    }
    // One of these may lie in a variable. A module's constructor may have changed it already.
    const uint32_t *pointers = (const void *)(bias + image->pointers);
    for (uint32_t i = 0; i < image->pointer_count; i++) {
        uintptr_t value;
        memcpy(&value, (const void *)(bias + pointers[i]), sizeof value);
        if (alias_for_home(value))
            write_word(file, bias + pointers[i], alias_for_home(value));
    }
    for (const struct mask_variables *one = all; one < all + image->variable_count; one++)
        for (struct moved_variables *range = masking.variables; range < ranges_end(); range++)
            if (range->home.size && range->home.start == (const char *)bias + one->start &&
                !move_bytes(range))
                stop_starting("cannot protect the variables of %s", file->dlpi_name);
}

// The masked code is among the last things in a file.
void variables_drop(const struct masked_file *file) {
    for (struct moved_variables *range = masking.variables; range < ranges_end(); range++) {
        size_t size = range->home.size;
        if (!size || (uintptr_t)range->home.start < file->bias ||
            range->home.start > file->copies.start)
            continue;
        range->home.size = 0;
        pages_unmap(range->shares, size + PAGE);
        pages_unmap(range->shares + STRIPE, size + 2UL * PAGE);
    }
}

void variables_lock(void) {
    for (struct moved_variables *range = masking.variables; range < ranges_end(); range++)
        if (range->home.size)
            shares_lock(range->shares, range->home.size);
}
