// Lends `printf` its format, its list of arguments and the strings in it.
#include "loans.h"

#include <string.h>

enum { GENERAL_AREA = 48, VECTOR_AREA = 176, WORD = 8, VECTOR = 16 };

// A `va_list`, as the ABI has it.
struct list {
    unsigned general_offset;
    unsigned vector_offset;
    char *stack;
    char *registers;
};

struct transfer {
    struct list from;
    uint64_t *to;
    const uint64_t *end;
};

static uint64_t *move_word(struct transfer *transfer, unsigned *offset, unsigned limit,
                           unsigned stride) {
    bool is_in_register = *offset < limit;
    const char *from = is_in_register ? transfer->from.registers + *offset : transfer->from.stack;
    *offset += is_in_register ? stride : 0;
    transfer->from.stack += is_in_register ? 0 : WORD;
    return mask_memmove(transfer->to++, from, WORD);
}

static uint64_t *move_general(struct transfer *transfer) {
    return move_word(transfer, &transfer->from.general_offset, GENERAL_AREA, WORD);
}

static void move_real(struct transfer *transfer, bool is_long) {
    if (!is_long) {
        move_word(transfer, &transfer->from.vector_offset, VECTOR_AREA, VECTOR);
        return;
    }
    transfer->from.stack += -(uintptr_t)transfer->from.stack % VECTOR;
    transfer->to += (uintptr_t)transfer->to % VECTOR / WORD;
    mask_memmove(transfer->to, transfer->from.stack, VECTOR);
    transfer->from.stack += VECTOR;
    transfer->to += VECTOR / WORD;
}

// A width or a precision.
static long take_number(struct transfer *transfer, const char **at) {
    if (**at == '*') {
        ++*at;
        return (int)*move_general(transfer);
    }
    long number = 0;
    for (; **at >= '0' && **at <= '9' && number <= INT32_MAX; ++*at)
        number = 10 * number + (**at - '0');
    return number;
}

static void move_string(struct lender *lender, struct transfer *transfer, long precision) {
    char **text = (char **)move_general(transfer);
    if (!mask_open_alias(*text))
        return;
    size_t length =
        mask_strnlen(mask_open_alias(*text), precision < 0 ? SIZE_MAX : (size_t)precision);
    *text = lend(lender, *text, length + (length != (size_t)precision), READ);
}

// Returns the conversion's end, or NULL for one that is left to faults: one with numbered
// arguments, with wide strings, that writes, or that the program has added.
static const char *move_conversion(struct lender *lender, struct transfer *transfer,
                                   const char *at) {
    enum { MOST_WORDS = 5 };
    if (transfer->end - transfer->to < MOST_WORDS)
        return NULL;
    at += strspn(at, "-+ #0'I");
    take_number(transfer, &at);
    long precision = *at == '.' ? (at++, take_number(transfer, &at)) : -1;
    size_t modifiers = strspn(at, "hlLqjzZt");
    bool is_long = modifiers > 1 || *at == 'L' || *at == 'q';
    char conversion = at[modifiers];
    if (!conversion)
        return NULL;
    if (strchr("diouxXcp", conversion))
        move_general(transfer);
    else if (strchr("eEfFgGaA", conversion))
        move_real(transfer, is_long);
    else if (conversion == 's' && !modifiers)
        move_string(lender, transfer, precision);
    else if (conversion != '%' && conversion != 'm')
        return NULL;
    return at + modifiers + 1;
}

bool lend_format(struct lender *lender, const char **format, va_list given, va_list lent) {
    enum { WORDS = 64 };
    const char *alias = mask_open_alias(*format);
    const char *plain =
        alias ? lend(lender, (char *)*format, mask_strlen(alias) + 1, READ) : *format;
    uint64_t *words = lend_scratch(lender, WORDS * sizeof *words);
    struct transfer transfer = {.to = words, .end = words + WORDS};
    mask_memmove(&transfer.from, given, sizeof transfer.from);
    for (const char *at = plain; (at = strchr(at, '%'));)
        if (!(at = move_conversion(lender, &transfer, at + 1)))
            return false;
    memcpy(lent, &(struct list){GENERAL_AREA, VECTOR_AREA, (char *)words, NULL},
           sizeof(struct list));
    *format = plain;
    return true;
}
