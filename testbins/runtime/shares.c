// Built into libtoy.so, for `masked.c`. Under masking all of its frames are masked.
#include "shares.h"

#include <stdlib.h>
#include <string.h>

#define ALIKE 0x0101010101010101UL

enum { WORDS = 4, BLOCK_WORDS = 1 << 15, NUMBERS = 40 };

static struct held {
    volatile uint64_t words[WORDS];
    volatile uint8_t counts[8];
    uint64_t block[2][BLOCK_WORDS];
} *volatile held;

void shares_hold(void (*callback)(void)) {
    struct held own = {0};
    held = &own;
    callback();
    held = NULL;
}

void shares_churn(const volatile bool *done, bool copies) {
    for (uint8_t next = 0; !*done; next++) {
        for (int i = 0; i < WORDS; i++)
            held->words[i] = next * ALIKE;
        if (copies)
            memcpy(held->block[0], held->block[1], sizeof held->block[0]);
    }
}

long shares_torn_words(void) {
    long torn = 0;
    for (int i = 0; i < WORDS; i++) {
        uint64_t word = held->words[i];
        torn += word != (uint8_t)word * ALIKE;
    }
    for (int i = 0; i < BLOCK_WORDS; i++)
        torn += held->block[0][i] != 0;
    return torn;
}

void shares_count(int byte, long times) {
    while (times--)
        held->counts[byte]++;
}

int shares_counted(int byte) {
    return held->counts[byte];
}

void shares_repeat(const void *key, int times, void (*look)(const void *)) {
    uint64_t value = *(const uint64_t *)key;
    volatile uint64_t word;
    while (times--) {
        word = value;
        look((const void *)&word);
    }
}

double shares_call_with_many(shares_sum *callback) {
    return 1 + callback(1, 2, 3, 4, 5, 6, 7, 8, 9, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5, 8.5, 9.5);
}

bool shares_call_holding(const void *key, void (*callback)(void)) {
    uint64_t word = *(const uint64_t *)key;
    register uint64_t rbx __asm__("rbx") = word;
    register uint64_t r12 __asm__("r12") = word;
    register uint64_t r13 __asm__("r13") = word;
    register uint64_t r14 __asm__("r14") = word;
    register uint64_t r15 __asm__("r15") = word;
    __asm__ volatile("" : "+r"(rbx), "+r"(r12), "+r"(r13), "+r"(r14), "+r"(r15));
    callback();
    __asm__ volatile("" : "+r"(rbx), "+r"(r12), "+r"(r13), "+r"(r14), "+r"(r15));
    return rbx == word && r12 == word && r13 == word && r14 == word && r15 == word;
}

static int compare(const void *left, const void *right) {
    return *(const int *)left - *(const int *)right;
}

long shares_sort(void) {
    int numbers[NUMBERS];
    for (int i = 0; i < NUMBERS; i++)
        numbers[i] = i * 17 % NUMBERS;
    qsort(numbers, NUMBERS, sizeof *numbers, compare);
    long in_place = 0;
    for (int i = 0; i < NUMBERS; i++)
        in_place += numbers[i] == i;
    return in_place;
}

int shares_catch(void (*callback)(jmp_buf)) {
    jmp_buf buffer;
    volatile int factor = 6;
    switch (setjmp(buffer)) {
    case 0:
        factor++;
        callback(buffer);
        return 0;
    case 3:
        return 3 * factor;
    default:
        return -1;
    }
}
