// `printf` and its kin for masked code. They would fault at every few bytes, and hand a long string
// straight to the kernel.
#include "loans.h"

#include <dlfcn.h>
#include <stdio.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the forms under _FORTIFY_SOURCE, which check if
// `level`.
int __vfprintf_chk(FILE *file, int level, const char *format, va_list list);
int __vdprintf_chk(int descriptor, int level, const char *format, va_list list);
int __vsprintf_chk(char *text, int level, size_t room, const char *format, va_list list);
int __vsnprintf_chk(char *text, size_t size, int level, size_t room, const char *format,
                    va_list list);
// NOLINTEND(bugprone-reserved-identifier)

struct sink {
    enum { STREAM, DESCRIPTOR, UNBOUNDED, BOUNDED } kind;
    int level;
    FILE *file;
    int descriptor;
    char *text;
    size_t size;
    size_t room; // SIZE_MAX if the compiler did not know it.
};

// NOLINTBEGIN(clang-analyzer-valist.Uninitialized): `lend_format` fills the list.
static int print_plainly(const struct sink *sink, const char *format, va_list list) {
    switch (sink->kind) {
    case STREAM:
        return __vfprintf_chk(sink->file, sink->level, format, list);
    case DESCRIPTOR:
        return __vdprintf_chk(sink->descriptor, sink->level, format, list);
    case UNBOUNDED:
        // Only this form lets a buffer be printed into itself, as old programs do.
        return sink->room == SIZE_MAX && !sink->level
                   ? vsprintf(sink->text, format, list)
                   : __vsprintf_chk(sink->text, sink->level, sink->room, format, list);
    default:
        return __vsnprintf_chk(sink->text, sink->size, sink->level, sink->room, format, list);
    }
}

// Where the size says little, the text is measured first.
static void lend_text(struct lender *lender, struct sink *sink, const char *format, va_list list) {
    size_t size = sink->size;
    if (sink->kind == UNBOUNDED || size > PAGE) {
        va_list again;
        va_copy(again, list);
        int length = vsnprintf(NULL, 0, format, again);
        va_end(again);
        if (length < 0 || (sink->kind == UNBOUNDED ? length + 1UL : size) > sink->room)
            return;
        size = sink->kind == BOUNDED && size <= (size_t)length ? size : length + 1UL;
    }
    sink->kind = BOUNDED;
    sink->size = size;
    sink->text = lend(lender, sink->text, size, FILLED);
}
// NOLINTEND(clang-analyzer-valist.Uninitialized)

static int print(struct sink sink, const char *format, va_list given) {
    size_t room = lender_room();
    char space[room + 1];
    struct lender lender = {.space = space, .room = room};
    va_list lent;
    bool is_lent = format && lend_format(&lender, &format, given, lent);
    if (is_lent && mask_open_alias(sink.text))
        lend_text(&lender, &sink, format, lent);
    int length = print_plainly(&sink, format, is_lent ? lent : given);
    return (int)lender_finish(&lender, length, length < 0 ? 0 : length + 1UL);
}

// Each has a name before and after the `v` of its other form, the parameters before the format,
// and its sink.
// clang-format off
#define PRINTS(X)                                                                                  \
    X(, printf, (), (STREAM, .file = stdout))                                                      \
    X(, fprintf, (FILE *file,), (STREAM, .file = file))                                            \
    X(, dprintf, (int number,), (DESCRIPTOR, .descriptor = number))                                \
    X(, sprintf, (char *text,), (UNBOUNDED, .text = text, .room = SIZE_MAX))                       \
    X(, snprintf, (char *text, size_t size,),                                                      \
      (BOUNDED, .text = text, .size = size, .room = SIZE_MAX))                                     \
    X(__, printf_chk, (int level,), (STREAM, level, .file = stdout))                               \
    X(__, fprintf_chk, (FILE *file, int level,), (STREAM, level, .file = file))                    \
    X(__, dprintf_chk, (int number, int level,), (DESCRIPTOR, level, .descriptor = number))        \
    X(__, sprintf_chk, (char *text, int level, size_t room,),                                      \
      (UNBOUNDED, level, .text = text, .room = room))                                              \
    X(__, snprintf_chk, (char *text, size_t size, int level, size_t room,),                        \
      (BOUNDED, level, .text = text, .size = size, .room = room))
// clang-format on

#define SPREAD(...) __VA_ARGS__
#define DEFINE(before, name, parameters, fields)                                                   \
    static int wrap_v##name(SPREAD parameters const char *format, va_list list) {                  \
        return print((struct sink){.kind = SPREAD fields}, format, list);                          \
    }                                                                                              \
    static int wrap_##name(SPREAD parameters const char *format, ...) {                            \
        va_list list;                                                                              \
        va_start(list, format);                                                                    \
        int length = print((struct sink){.kind = SPREAD fields}, format, list);                    \
        va_end(list);                                                                              \
        return length;                                                                             \
    }
PRINTS(DEFINE)

#define ENTRIES(before, name, parameters, fields)                                                  \
    {#before #name, wrap_##name}, {#before "v" #name, wrap_v##name},

void prints_each(void (*add)(void *target, void *stand_in, bool is_masked)) {
    static const struct {
        const char *name;
        void *wrapper;
    } all[] = {PRINTS(ENTRIES)};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        add(dlsym(RTLD_NEXT, all[i].name), all[i].wrapper, false);
}
