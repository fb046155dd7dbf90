// Runs generated cases, each a few instructions around one memory operand, and dumps the machine.
// `tests/support/mask_forms.py` writes the cases and reads the dumps.
#pragma once

#include <stdint.h>

enum { WINDOW = 256 };
enum memory { STACK, HEAP, GLOBAL, ORDINARY, MEMORIES };

struct machine {
    _Alignas(64) uint8_t vectors[32][64];
    uint8_t window[WINDOW]; // The memory around the operand.
    uint64_t general[16];
    uint64_t opmasks[8];
    uint64_t flags;
    uint64_t is_alias;
};

void forms_load(const char *path);
// `forms_run` returns 0 if the case cannot use that memory.
int forms_run(unsigned number, enum memory memory, uint64_t seed, struct machine *result);
