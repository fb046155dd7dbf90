// The metadata, its lock and its protection. It lies under a key of its own, which threads have
// read-only; without keys, its pages are read-only.
#include "../size_classes.h"
#include "groups.h"

#include <pthread.h>
#include <string.h>

enum { ARENA = 256 << 20, FIRST_BUCKETS = 64 };

struct book book;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static bool set_pages(int rights) {
    int key = sealed.book_key ? sealed.book_key : -1;
    return pkey_mprotect(&book, sizeof book, rights, key) == 0 &&
           pkey_mprotect(sealed.arena, ARENA, rights, key) == 0;
}

int book_start(void) {
    sealed.arena = mmap(NULL, ARENA, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (sealed.arena == MAP_FAILED)
        return ENOMEM;
    madvise(sealed.arena, ARENA, MADV_NOHUGEPAGE);
    if (set_pages(sealed.book_key ? READ_WRITE : PROT_READ))
        return 0;
    munmap(sealed.arena, ARENA);
    return ENOMEM;
}

static bool was_outermost;

static int unlock(int result) {
    pthread_mutex_unlock(&mutex);
    holds.is_in_book = false;
    return result;
}

int book_enter(void) {
    if (!LOAD(sealed.is_ready))
        return ENXIO;
    if (holds.is_in_book)
        return EDEADLK;
    holds.is_in_book = true;
    pthread_mutex_lock(&mutex);
    if (!sealed.book_key)
        return set_pages(READ_WRITE) ? 0 : unlock(ENOMEM);
    was_outermost = is_outermost(read_pkru());
    pkey_set(sealed.book_key, 0);
    return 0;
}

int book_leave(int result) {
    // Nothing would tell the library when this thread's holds are gone.
    if (holds.is_exiting && holds.member)
        members_part();
    if (sealed.book_key) {
        if (was_outermost)
            keys_refresh();
        pkey_set(sealed.book_key, was_outermost ? PKEY_DISABLE_WRITE : PKEY_DISABLE_ACCESS);
    } else if (!set_pages(PROT_READ) && !result) {
        result = ENOMEM;
    }
    return unlock(result);
}

void book_note_outermost(void) {
    if (sealed.book_key)
        pkey_set(sealed.book_key, PKEY_DISABLE_WRITE);
}

bool book_caller_is_outermost(void) {
    return was_outermost;
}

void *book_allocate(size_t size) {
    unsigned class = class_for(size);
    void **block = book.free_blocks[class];
    if (block) {
        book.free_blocks[class] = *block;
        return memset(block, 0, size);
    }
    if (class_size(class) > ARENA - book.arena_used)
        return NULL;
    book.arena_used += class_size(class);
    return sealed.arena + book.arena_used - class_size(class);
}

void book_release(void *block, size_t size) {
    *(void **)block = book.free_blocks[class_for(size)];
    book.free_blocks[class_for(size)] = block;
}

static struct group **bucket_of(unsigned number) {
    return &book.buckets[(number * 0x9e3779b97f4a7c15 >> 32) & (book.bucket_count - 1)];
}

static void insert(struct group *group) {
    group->next = *bucket_of(group->number);
    *bucket_of(group->number) = group;
}

static bool grow(void) {
    struct group **old = book.buckets;
    size_t old_count = book.bucket_count;
    size_t count = old ? 2 * old_count : FIRST_BUCKETS;
    struct group **buckets = book_allocate(count * sizeof(void *));
    if (!buckets)
        return false;
    book.buckets = buckets;
    book.bucket_count = count;
    if (!old)
        return true;
    for (size_t i = 0; i < old_count; i++)
        for (struct group *group = old[i], *next; group; group = next) {
            next = group->next;
            insert(group);
        }
    book_release(old, old_count * sizeof(void *));
    return true;
}

struct group *book_find(unsigned number) {
    struct group *group = book.buckets ? *bucket_of(number) : NULL;
    while (group && group->number != number)
        group = group->next;
    return group;
}

struct group *book_add(unsigned number) {
    if (book.group_count == book.bucket_count && !grow())
        return NULL;
    struct group *group = book_allocate(sizeof *group);
    if (group) {
        group->number = number;
        insert(group);
        book.group_count++;
    }
    return group;
}

void book_remove(struct group *group) {
    struct group **link = bucket_of(group->number);
    while (*link != group)
        link = &(*link)->next;
    *link = group->next;
    book.group_count--;
    book_release(group, sizeof *group);
}
