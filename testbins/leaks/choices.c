// Built from this file alone. `choices KEYFILE` lets each bit of a key choose a value in several
// ways, none of which moves the key's data, and stores each choice in memory of its own.
//
// The functions named `by_` leak. A second argument is `threaded`, to run them in a thread, or
// `harmless`, to run only the functions of that name.
#include <emmintrin.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SEPARATE __attribute__((noipa))

enum { KEY_SIZE = 16, ENTRIES = 2 };

typedef volatile uint64_t cell;

static cell picked, branched;

static SEPARATE void by_table(const uint64_t *table, size_t bit) {
    picked = table[bit];
}

static SEPARATE void by_setcc(cell *to, uint64_t bit) {
    uint8_t is_set;
    __asm__("test %1, %1; setnz %0" : "=q"(is_set) : "r"(bit) : "cc");
    *to = is_set;
}

static SEPARATE void by_cmov(cell *to, uint64_t bit) {
    uint64_t value = 5;
    __asm__("test %1, %1; cmovnz %2, %0" : "+r"(value) : "r"(bit), "r"(7UL) : "cc");
    *to = value;
}

static SEPARATE void by_borrow(cell *to, uint64_t bit) {
    uint64_t value;
    __asm__("cmp $1, %1; sbb %0, %0" : "=r"(value) : "r"(bit) : "cc");
    *to = value;
}

static SEPARATE void by_vector_mask(cell *to, uint64_t bit) {
    *to = _mm_movemask_epi8(_mm_cmpeq_epi8(_mm_set1_epi8((char)bit), _mm_setzero_si128()));
}

static SEPARATE __attribute__((optimize("O0"))) void by_branch(uint64_t bit) {
    if (bit)
        branched = 1;
    else
        branched = 2;
}

// It has nothing but a register to tell that it handles a secret.
static SEPARATE uint64_t by_spill(uint64_t bit) {
    cell spilled = bit;
    return spilled;
}

static SEPARATE void *choose(void *key) {
    uint64_t *table = malloc(ENTRIES * sizeof *table);
    cell *cells[] = {malloc(sizeof(cell)), malloc(sizeof(cell)), malloc(sizeof(cell)),
                     malloc(sizeof(cell))};
    table[0] = 11;
    table[1] = 13;
    uint64_t sum = 0;
    for (int i = 0; i < 8 * KEY_SIZE; i++) {
        uint64_t bit = ((const uint8_t *)key)[i / 8] >> i % 8 & 1;
        by_table(table, bit);
        by_setcc(cells[0], bit);
        by_cmov(cells[1], bit);
        by_borrow(cells[2], bit);
        by_vector_mask(cells[3], bit);
        by_branch(bit);
        sum = 3 * sum + by_spill(bit) + picked + branched;
        sum += *cells[0] + *cells[1] + *cells[2] + *cells[3];
    }
    memcpy(key, &sum, sizeof sum);
    free(table);
    for (size_t i = 0; i < sizeof cells / sizeof *cells; i++)
        free((void *)cells[i]);
    return NULL;
}

static SEPARATE void harmless_counting(cell *to, const cell *key) {
    for (uint64_t i = 0; i < 100; i++)
        *to = *key + i;
}

static SEPARATE void harmless_wiping(cell *key) {
    for (int i = 0; i < 100; i++)
        key[i % 2] = 0;
}

// The same bytes go to the same place each time, but the host gets them anyway.
static SEPARATE void harmless_output(cell *to, const cell *key) {
    for (int i = 0; i < 100; i++) {
        *to = key[0] ^ key[1];
        if (write(STDOUT_FILENO, (const void *)to, sizeof *to) != sizeof *to)
            exit(1);
    }
}

int main(int argc, char **argv) {
    void *key = malloc(KEY_SIZE);
    if (argc < 2 || read(open(argv[1], O_RDONLY), key, KEY_SIZE) != KEY_SIZE)
        exit(1);
    pthread_t thread;
    if (argc == 2) {
        choose(key);
    } else if (!strcmp(argv[2], "threaded")) {
        pthread_create(&thread, NULL, choose, key);
        pthread_join(thread, NULL);
    } else {
        cell *other = malloc(sizeof *other);
        harmless_counting(other, key);
        harmless_output(other, key);
        harmless_wiping(key);
        free((void *)other);
    }
    return write(STDOUT_FILENO, key, sizeof(uint64_t)) != sizeof(uint64_t);
}
