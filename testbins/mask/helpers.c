// Built with: cc @compile_flags.txt helpers.c bare.c and the runtime's helpers
// The helpers and the stand-ins do to masked memory what the processor and the C library do to a
// plain model, alone and among threads. Its arguments are a case, a generator, and whether to lock.
#include "bare.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { ROUNDS = 20000, THREADS = 4, STRIPE = 256, WORD = 8 };

// The first half stands for masked memory, and the second for `ordinary`.
static uint8_t model[2 * AREA], ordinary[AREA];
static uint8_t before[2][AREA];

static uint8_t *actual(size_t place) {
    return place < AREA ? masked + place : ordinary + (place - AREA);
}

// Often at an end of the area or of a stripe.
static size_t draw_place(size_t size) {
    size_t place = draw() % 2 ? draw() % AREA : draw() % 3 * (AREA / 2) + draw() % 80 - 40;
    return (ptrdiff_t)place < 0 ? 0 : place + size > AREA ? AREA - size : place;
}

static size_t draw_either(size_t size) {
    return draw_place(size) + (draw() % 3 ? 0 : AREA);
}

static size_t draw_near(size_t other, size_t size) {
    size_t place = other + draw() % 48 - 24;
    bool fits = place / AREA == other / AREA && place % AREA + size <= AREA;
    return fits && draw() % 2 ? place : draw_either(size);
}

static size_t draw_size(void) {
    return draw() % (draw() % 4 ? 40 : draw() % 8 ? 700 : 2500);
}

static struct machine draw_machine(void) {
    struct machine machine;
    for (size_t i = 0; i < sizeof machine; i++)
        ((uint8_t *)&machine)[i] = draw();
    return machine;
}

// Both shares of each word that was written are new, and no other word has changed.
static void check_written(size_t place, size_t size) {
    REQUIRE(!memcmp(ordinary, model + AREA, AREA));
    for (size_t at = 0; at < AREA; at += WORD) {
        uint64_t data = *(uint64_t *)(shares + at);
        uint64_t mask = *(uint64_t *)(shares + at + MASK_DISTANCE);
        bool is_written = size && at + WORD > place && at < place + size;
        REQUIRE((data ^ mask) == *(uint64_t *)(model + at));
        REQUIRE(is_written == (data != *(uint64_t *)(before[0] + at)));
        REQUIRE(is_written == (mask != *(uint64_t *)(before[1] + at)));
    }
    memcpy(before[0], shares, AREA);
    memcpy(before[1], shares + MASK_DISTANCE, AREA);
}

static void values(void) {
    for (int round = 0; round < ROUNDS; round++) {
        size_t size = 1U << draw() % 6;
        size_t place = draw_place(size);
        bool is_atomic = size <= 16 && draw() % 2;
        struct machine given = draw_machine();
        given.r11 = (uintptr_t)actual(place);
        struct machine loaded = given, stored = given;
        call_helper(is_atomic ? MASK_LINK_ACQUIRE : MASK_LINK_LOAD, size, &loaded);
        call_helper(is_atomic ? MASK_LINK_RELEASE : MASK_LINK_STORE, size, &stored);
        REQUIRE(!memcmp(&stored, &given, offsetof(struct machine, vector)));
        struct machine expected = given;
        memset(expected.vector, 0, sizeof expected.vector);
        memcpy(expected.vector, model + place, size);
        REQUIRE(!memcmp(&loaded, &expected, sizeof loaded));
        memcpy(model + place, given.vector, size);
        check_written(place, size);
    }
}

static void repeats(void) {
    for (int round = 0; round < ROUNDS; round++) {
        size_t size = draw_size();
        size_t to = draw_either(size), from = draw_near(to, size);
        bool fills = draw() % 2;
        struct machine machine = draw_machine();
        machine.rdi = (uintptr_t)actual(to);
        machine.rsi = (uintptr_t)actual(from);
        machine.rcx = size;
        struct machine expected = machine;
        expected.rdi += size;
        expected.rsi += fills ? 0 : size;
        expected.rcx = 0;
        for (size_t i = 0; i < size; i++)
            model[to + i] = fills ? machine.rax >> i % WORD * 8 : model[from + i];
        call_helper(fills ? MASK_LINK_FILL : MASK_LINK_COPY, 1, &machine);
        REQUIRE(!memcmp(&machine, &expected, offsetof(struct machine, vector)));
        check_written(to, size);
    }
}

typedef long function(void *, uintptr_t, size_t, size_t);
static function *wanted, *stand_in;

static void note(void *target, void *code, bool is_masked) {
    if (target == wanted && is_masked)
        stand_in = code;
}

// After the first argument: p is a pointer, c a character, n a size and r the room. Then the
// result: a pointer, a sign, a number or nothing.
static const struct {
    const char *name, *arguments;
    char result;
    bool writes, may_overlap;
} functions[] = {
    {"memmove", "pn", 'p', true, true},       {"__memmove_chk", "pnr", 'p', true, true},
    {"memcpy", "pn", 'p', true, false},       {"mempcpy", "pn", 'p', true, false},
    {"memset", "cn", 'p', true, false},       {"explicit_bzero", "n", '-', true, false},
    {"memcmp", "pn", 's', false, true},       {"strcmp", "p", 's', false, true},
    {"strncmp", "pn", 's', false, true},      {"memchr", "cn", 'p', false, false},
    {"strchr", "c", 'p', false, false},       {"strrchr", "c", 'p', false, false},
    {"strchrnul", "c", 'p', false, false},    {"strlen", "", 'n', false, false},
    {"strnlen", "n", 'n', false, false},      {"strncpy", "pn", 'p', true, false},
    {"strcpy", "p", 'p', true, false},        {"__stpcpy_chk", "pr", 'p', true, false},
    {"__memset_chk", "cnr", 'p', true, false}};

// Nearly all one letter, so that comparisons go far.
static void plant_text(size_t place, size_t size) {
    for (size_t i = 0; i < size; i++)
        model[place + i] = i + 1 == size ? 0 : draw() % 32 ? 'a' : draw() % 3 * 0x61;
    mask_memmove(actual(place), model + place, size);
    check_written(place, size);
}

static void strings(void) {
    for (int round = 0; round < ROUNDS; round++) {
        __auto_type one = functions[draw() % (sizeof functions / sizeof *functions)];
        size_t room = draw_size() + 1, size = draw() % (room + 1);
        size_t first = draw_either(room), second = draw_near(first, room);
        if (!one.may_overlap && first < second + room && second < first + room)
            continue;
        plant_text(first, room);
        plant_text(second, room);
        uintptr_t plain[3] = {0}, given[3] = {0};
        for (size_t i = 0; one.arguments[i]; i++) {
            char kind = one.arguments[i];
            plain[i] = given[i] = kind == 'n' ? size : kind == 'r' ? room : draw() % 3 * 0x61;
            if (kind == 'p')
                plain[i] = (uintptr_t)(model + second), given[i] = (uintptr_t)actual(second);
        }
        size_t written = strchr(one.arguments, 'n') ? size : strlen((char *)model + second) + 1;
        wanted = dlsym(RTLD_DEFAULT, one.name);
        mask_stand_ins_each(note);
        long expected = wanted(model + first, plain[0], plain[1], plain[2]);
        long result = stand_in(actual(first), given[0], given[1], given[2]);
        if (one.result == 'p' && expected)
            expected += actual(first) - (model + first);
        if (one.result == 's')
            REQUIRE(((int)result > 0) == ((int)expected > 0) && !(int)result == !(int)expected);
        else
            REQUIRE(one.result == '-' || result == expected);
        check_written(first, one.writes ? written : 0);
    }
}

static uint64_t access_word(unsigned link, size_t place, size_t size, uint64_t value) {
    struct machine machine = {.r11 = (uintptr_t)(masked + place)};
    memcpy(machine.vector, &value, sizeof value);
    call_helper(link, size, &machine);
    return *(uint64_t *)machine.vector;
}

// The second counter lies across two stripes. Each thread has a byte in its last word.
enum {
    COUNTER = 0,
    FLAG = 8,
    SPLIT_COUNTER = STRIPE - 4,
    BYTES = STRIPE + 4,
    BUSY_ROUNDS = 200000
};

static void check_flag(void) {
    uint64_t flag = access_word(MASK_LINK_LOAD, FLAG, WORD, 0);
    REQUIRE(flag == (flag & 0xff) * 0x0101010101010101);
}

static void *contend(void *number) {
    bare_start_thread();
    size_t own = BYTES + (size_t)number;
    for (unsigned round = 1; round <= BUSY_ROUNDS; round++) {
        size_t counter = round % 2 ? COUNTER : SPLIT_COUNTER;
        uint64_t count = access_word(MASK_LINK_ACQUIRE, counter, WORD, 0);
        access_word(MASK_LINK_RELEASE, counter, WORD, count + 1);
        REQUIRE(access_word(MASK_LINK_LOAD, own, 1, 0) == (uint8_t)(round - 1));
        if (round % 3)
            access_word(MASK_LINK_STORE, own, 1, round);
        else
            mask_memmove(masked + own, &round, 1);
        mask_memset(masked + FLAG, (int)round, WORD);
        check_flag();
    }
    return NULL;
}

static void threads(void) {
    pthread_t all[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        REQUIRE(!pthread_create(&all[i], NULL, contend, (void *)i));
    for (int i = 0, status; i < 20; i++) {
        if (!fork())
            check_flag(), _exit(0);
        REQUIRE(wait(&status) > 0 && !status);
    }
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(all[i], NULL);
    REQUIRE(access_word(MASK_LINK_LOAD, COUNTER, WORD, 0) == THREADS * BUSY_ROUNDS / 2);
    REQUIRE(access_word(MASK_LINK_LOAD, SPLIT_COUNTER, WORD, 0) == THREADS * BUSY_ROUNDS / 2);
}

int main(int count, char **words) {
    REQUIRE(count == 4);
    bare_start(!strcmp(words[2], "aes") ? MASK_GENERATOR_AES : MASK_GENERATOR_XORSHIFT);
    if (!strcmp(words[3], "shared"))
        mask_share();
    (!strcmp(words[1], "values")    ? values
     : !strcmp(words[1], "repeats") ? repeats
     : !strcmp(words[1], "strings") ? strings
                                    : threads)();
}
