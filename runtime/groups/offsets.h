// Where `gate.S` finds the fields of the structures in `groups.h`. `access.c` checks them.
#pragma once

#define KEYS 16
#define HINTS 1024
#define DEEPEST_LEVEL 62

#define SEALED_GATE_EXPECTED 4
#define SEALED_QUICK_MASK 8
#define SEALED_HAS_GATE 13

#define HOLDS_WAS_TOLD 1
#define HOLDS_IS_QUICK 2
#define HOLDS_USES 4
#define HOLDS_LEVELS 8
#define HOLDS_LAST_USE 136

#define BOOK_OTHER_BITS 128
#define BOOK_DENIALS 192
#define BOOK_EPOCH 448
#define BOOK_HINTS 456
