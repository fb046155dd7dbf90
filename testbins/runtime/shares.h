// What `shares.c` adds to the toy library.
#pragma once

#include <setjmp.h>
#include <stdbool.h>
#include <stdint.h>

// Calls back while a frame holds the words and the block that the next five work on.
void shares_hold(void (*callback)(void));
// Keeps storing words whose bytes are all alike, and copies the block, until `done` says so.
void shares_churn(const volatile bool *done, bool copies);
long shares_torn_words(void);
// Adds to one byte of a word, with no lock, since no other thread has that byte.
void shares_count(int byte, long times);
int shares_counted(int byte);
// Stores the same word many times, and calls back with its address after each.
void shares_repeat(const void *key, int times, void (*look)(const void *));

typedef double shares_sum(long, long, long, long, long, long, long, long, long, double, double,
                          double, double, double, double, double, double, double);
double shares_call_with_many(shares_sum *callback);
// The key is in each register that calls preserve. Returns whether it still is afterwards.
bool shares_call_holding(const void *key, void (*callback)(void));
long shares_sort(void);
// Returns what the callback jumped back with, times a number in its frame.
int shares_catch(void (*callback)(jmp_buf));
