// A cache of 1 GB that its threads open only while they store or fetch a value.
#include "example.h"

#include <pthread.h>

enum { VALUES = 1, THREADS = 4, VALUE_SIZE = 64 << 10, SLOTS = (1 << 30) / VALUE_SIZE };

static char (*slots)[VALUE_SIZE];
static _Atomic size_t hits;

static void store(size_t slot, const char *value) {
    check(harden_group_begin(VALUES, PROT_READ | PROT_WRITE));
    memcpy(slots[slot], value, VALUE_SIZE);
    check(harden_group_end(VALUES));
}

static void fetch(size_t slot, char *value) {
    check(harden_group_begin(VALUES, PROT_READ));
    memcpy(value, slots[slot], VALUE_SIZE);
    check(harden_group_end(VALUES));
}

static void *serve(void *first) {
    char value[VALUE_SIZE] = {0};
    for (size_t slot = (size_t)first; slot < SLOTS; slot += THREADS) {
        memcpy(value, &slot, sizeof slot);
        store(slot, value);
    }
    for (size_t slot = (size_t)first; slot < SLOTS; slot += THREADS) {
        fetch(slot, value);
        hits += memcmp(value, &slot, sizeof slot) == 0;
    }
    return NULL;
}

int main(int argc, char **argv) {
    bool is_unprotected = start(argc, argv);
    check(harden_group_map(VALUES, SLOTS * sizeof *slots, (void **)&slots));
    madvise(slots, SLOTS * sizeof *slots, MADV_HUGEPAGE);
    if (is_unprotected)
        check(harden_group_protect(VALUES, PROT_READ));
    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        if (pthread_create(&threads[i], NULL, serve, (void *)i) != 0)
            return 2;
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    printf("%zu MB stored and fetched\n", hits * VALUE_SIZE >> 20);

    // The bug: a read from outside the cache's functions.
    (void)*(volatile char *)slots[SLOTS / 2];
    puts("the bug succeeded");
    return 0;
}
