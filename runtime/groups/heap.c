// Objects in a group. A chunk is a region with objects of one size. Which of them are live is noted
// in the book, so that no overflow can mislead the allocator.
#include "../size_classes.h"
#include "groups.h"

#include <string.h>

enum { LARGEST_SMALL = 1 << 20, LARGEST_CHUNK = 32 << 20 };

// Each new chunk is as large as the group's others of its class together, so that there are few.
static struct region *chunk_with_room(struct group *group, size_t object_size) {
    size_t size = object_size;
    for (struct region **link = &group->regions; *link; link = &(*link)->next) {
        struct region *chunk = *link;
        if (chunk->object_size != object_size)
            continue;
        if (chunk->live_objects < chunk->objects) {
            *link = chunk->next;
            chunk->next = group->regions;
            return group->regions = chunk;
        }
        if (object_size <= LARGEST_SMALL)
            size = size + chunk->size < LARGEST_CHUNK ? size + chunk->size : LARGEST_CHUNK;
    }
    size += -size % PAGE;
    struct region *chunk = regions_add(group, size, size / object_size);
    if (chunk)
        chunk->object_size = object_size;
    return chunk;
}

static int allocate(struct group *group, size_t size, void **object) {
    if (!group)
        return ENOENT;
    struct region *chunk =
        size > PTRDIFF_MAX ? NULL : chunk_with_room(group, class_size(class_for(size)));
    if (!chunk)
        return ENOMEM;
    while (!~chunk->live[chunk->first_open_word])
        chunk->first_open_word++;
    uint64_t *word = &chunk->live[chunk->first_open_word];
    unsigned bit = __builtin_ctzl(~*word);
    *word |= 1UL << bit;
    chunk->live_objects++;
    *object = chunk->start + (chunk->first_open_word * 64 + bit) * chunk->object_size;
    return 0;
}

int harden_group_alloc(unsigned group, size_t size, void **object) {
    void *result = NULL;
    int error = object ? book_enter() : EINVAL;
    if (!error)
        error = book_leave(allocate(book_find(group), size, &result));
    if (object)
        *object = result;
    return error;
}

static int wipe(struct group *group, void *object, size_t size) {
    bool is_open = !group->key && group->rights & PROT_WRITE;
    int error = is_open ? 0 : access_begin(group, READ_WRITE);
    if (error)
        return error;
    explicit_bzero(object, size);
    return is_open ? 0 : access_end(group);
}

static int release(struct group *group, void *object) {
    if (!group)
        return ENOENT;
    if (!object)
        return 0;
    struct region *chunk = group->regions;
    while (chunk && (uintptr_t)object - (uintptr_t)chunk->start >= chunk->size)
        chunk = chunk->next;
    if (!chunk || !chunk->object_size)
        return EFAULT;
    size_t offset = (char *)object - chunk->start, index = offset / chunk->object_size;
    if (offset % chunk->object_size || index >= chunk->objects)
        return EFAULT;
    if (!(chunk->live[index / 64] >> index % 64 & 1))
        return EALREADY;
    if (chunk->object_size > LARGEST_SMALL)
        return regions_remove(group, chunk);
    int error = wipe(group, object, chunk->object_size);
    if (error)
        return error;
    chunk->live[index / 64] &= ~(1UL << index % 64);
    chunk->live_objects--;
    if (index / 64 < chunk->first_open_word)
        chunk->first_open_word = index / 64;
    return 0;
}

int harden_group_free(unsigned group, void *object) {
    int error = book_enter();
    return error ? error : book_leave(release(book_find(group), object));
}
