// A group's mappings. With a key they allow everything, and PKRU decides. Without one, their page
// permissions are the group's rights.
#include "groups.h"

static size_t record_size(size_t objects) {
    return sizeof(struct region) + (objects + 63) / 64 * sizeof(uint64_t);
}

static int apply(const struct group *group, const struct region *region) {
    int rights = group->rights, key = group->key;
    if (!sealed.book_key) {
        rights |= access_held(group);
        key = -1;
    } else if (key) {
        rights |= READ_WRITE;
    } else if (rights == PROT_EXEC) {
        key = book.closed_key;
    }
    if (pkey_mprotect(region->start, region->size, rights, key) == 0)
        return 0;
    return errno == ENOMEM ? ENOMEM : EACCES;
}

int regions_apply(const struct group *group) {
    int error = 0;
    for (const struct region *region = group->regions; region; region = region->next) {
        int result = apply(group, region);
        error = error ? error : result;
    }
    return error;
}

struct region *regions_add(struct group *group, size_t size, size_t objects) {
    char *start = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    struct region *region = book_allocate(record_size(objects));
    if (!region) {
        munmap(start, size);
        return NULL;
    }
    *region = (struct region){group->regions, start, size, .objects = objects};
    group->regions = region;
    if (madvise(start, size, MADV_DONTDUMP) == 0 && apply(group, region) == 0)
        return region;
    regions_remove(group, region);
    return NULL;
}

int regions_remove(struct group *group, struct region *region) {
    // Splitting a mapping can fail, and the pages would then keep their key.
    if (munmap(region->start, region->size) != 0)
        return ENOMEM;
    struct region **link = &group->regions;
    while (*link != region)
        link = &(*link)->next;
    *link = region->next;
    book_release(region, record_size(region->objects));
    return 0;
}

static int map(unsigned number, size_t size, void **address) {
    struct group *known = book_find(number);
    struct group *group = known ? known : book_add(number);
    if (!group)
        return ENOMEM;
    struct region *region = size ? regions_add(group, size, 0) : NULL;
    if (address)
        *address = region ? region->start : NULL;
    if (region || !size)
        return 0;
    if (!known && !group->regions)
        book_remove(group);
    return ENOMEM;
}

int harden_group_map(unsigned group, size_t size, void **address) {
    int error = size && !address ? EINVAL : book_enter();
    return error ? error : book_leave(map(group, size, address));
}

static int unmap(struct group *group) {
    if (!group)
        return ENOENT;
    int error = keys_withdraw(group);
    while (!error && group->regions)
        error = regions_remove(group, group->regions);
    if (!error) {
        keys_release(group);
        book_remove(group);
    }
    return error;
}

int harden_group_unmap(unsigned group) {
    int error = book_enter();
    return error ? error : book_leave(unmap(book_find(group)));
}
