// Built with: cc @compile_flags.txt -shared -fPIC -Wl,-soname,libforms.so forms.c cases.s
#include "forms.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define HIDDEN __attribute__((visibility("hidden")))

enum { PAGE = 4096, NO_REGISTER = -1, IN_FRAME = -1, IN_GLOBAL = -2, ALWAYS_SET = 0x202 };

// The operand is at `pointer + number * scale + displacement`, unless `pointer` is IN_FRAME or
// IN_GLOBAL.
struct form_case {
    void (*run)(void);
    int32_t pointer;
    int32_t number;
    int32_t scale;
    int32_t displacement;
    int32_t alignment;
    int32_t flags; // Those that the case leaves defined.
};

HIDDEN extern const struct form_case forms_cases[];
HIDDEN struct machine forms_before, forms_after;
HIDDEN _Alignas(PAGE) uint8_t forms_global[PAGE];
static _Alignas(64) uint8_t ordinary[WINDOW];
static uint8_t *heap;

// What holds a secret in the trace is masked from then on, whatever it holds.
void forms_load(const char *path) {
    int file = open(path, O_RDONLY);
    heap = aligned_alloc(64, WINDOW);
    if (!heap || read(file, heap, WINDOW) != WINDOW || close(file))
        abort();
    memcpy(forms_global, heap, WINDOW);
}

static uint64_t next(uint64_t *seed) {
    uint64_t value = *seed += 0x9e3779b97f4a7c15;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

// Carries and equal operands are too rare among random numbers.
static void fill(void *bytes, size_t size, uint64_t *seed) {
    for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
        uint64_t word = next(seed);
        if (word % 4 == 0)
            word = word & 4 ? 0 : UINT64_MAX;
        memcpy((uint8_t *)bytes + at, &word, sizeof word);
    }
}

static void aim(const struct form_case *form, const uint8_t *window, uint64_t *seed) {
    uint64_t offset = 64 + (next(seed) % 64 & -(uint64_t)form->alignment);
    if (next(seed) % 2)
        offset &= -(uint64_t)8;
    if (form->number != NO_REGISTER) {
        forms_before.general[form->number] = next(seed) % 256 - 64;
        offset -= forms_before.general[form->number] * form->scale;
    }
    forms_before.general[form->pointer] = (uintptr_t)window + offset - form->displacement;
}

int forms_run(unsigned number, enum memory memory, uint64_t seed, struct machine *result) {
    const struct form_case *form = &forms_cases[number];
    if ((form->pointer == IN_FRAME && memory != STACK) ||
        (form->pointer == IN_GLOBAL && memory != GLOBAL))
        return 0;
    _Alignas(64) uint8_t stack[WINDOW];
    uint8_t *window = (uint8_t *[]){stack, heap, forms_global, ordinary}[memory];
    fill(&forms_before, sizeof forms_before, &seed);
    forms_before.flags = (next(&seed) & 0x8d5) | ALWAYS_SET;
    memset(&forms_after, 0, sizeof forms_after);
    memcpy(window, forms_before.window, WINDOW);
    if (form->pointer >= 0)
        aim(form, window, &seed);

    form->run();

    if (form->pointer >= 0 && forms_after.general[form->pointer])
        forms_after.general[form->pointer] -= (uintptr_t)window;
    if (form->pointer != IN_FRAME)
        memcpy(forms_after.window, window, WINDOW);
    forms_after.flags &= form->flags;
    forms_after.is_alias = (intptr_t)window < 0;
    *result = forms_after;
    return 1;
}
