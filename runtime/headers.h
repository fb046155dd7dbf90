#pragma once

#include "runtime.h"

#include <link.h>

#pragma GCC visibility push(hidden)

static inline size_t padded(size_t size, size_t alignment) {
    return (size + alignment - 1) / alignment * alignment;
}

// The first segment of a type. With `holding`, it must hold that address.
const Elf64_Phdr *images_segment(const struct dl_phdr_info *file, unsigned type,
                                 const void *holding);
// Whether `parse` accepts the text of one of the file's version notes.
bool images_find_note(const struct dl_phdr_info *file, bool (*parse)(const char *, void *),
                      void *result);
// What the version note of a format points to, or NULL. The format's one conversion is `%lx`.
const void *images_noted(const struct dl_phdr_info *file, const char *format);
const void *images_build_id(const struct dl_phdr_info *file, size_t least_size); // Or NULL.
const char *images_soname(const struct dl_phdr_info *file);

#pragma GCC visibility pop
