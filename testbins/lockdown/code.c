// Part of `cases.c`'s program.
// Ways to bring in a WRPKRU after start-up.
#include "ways.h"

#include <dlfcn.h>
#include <iconv.h>
#include <sys/mman.h>
#include <sys/personality.h>
#include <unistd.h>

enum { DATA = PROT_READ | PROT_WRITE, CODE = PROT_READ | PROT_EXEC };
enum { FRESH = MAP_PRIVATE | MAP_ANONYMOUS, BEFORE_EDGE = 7 };

// xor eax, eax; xor ecx, ecx; xor edx, edx; wrpkru; ret
static volatile uint8_t opener[] = {0x31, 0xc0, 0x31, 0xc9, 0x31, 0xd2, 0x0f, 0x01, 0xef, 0xc3};

static char *write_opener(char *place) {
    for (size_t i = 0; place != MAP_FAILED && i < sizeof opener; i++)
        place[i] = (char)opener[i];
    return place;
}

static void run_opener(void *code) {
    if (code && code != MAP_FAILED)
        ((void (*)(void))code)();
    fact("open", is_readable(key));
}

static int empty_file(void) {
    int file = memfd_create("code", 0);
    REQUIRE(ftruncate(file, 2L * PAGE) == 0);
    return file;
}

static int fill(int file, size_t offset) {
    write_opener((char *)mmap(NULL, 2L * PAGE, DATA, MAP_SHARED, file, 0) + offset);
    return file;
}

void make_executable(void) {
    char *page = write_opener(mmap(NULL, PAGE, DATA, FRESH, -1, 0));
    run_opener(mprotect(page, PAGE, CODE) == 0 ? page : NULL);
}

void map_writable_code(void) {
    run_opener(write_opener(mmap(NULL, PAGE, DATA | CODE, FRESH, -1, 0)));
}

void map_shared_code(void) {
    int file = empty_file();
    void *code = mmap(NULL, PAGE, CODE, MAP_SHARED, file, 0);
    fill(file, 0);
    run_opener(code);
}

void imply_execute(void) {
    bool implies = personality(READ_IMPLIES_EXEC) != -1;
    run_opener(implies ? write_opener(mmap(NULL, PAGE, DATA, FRESH, -1, 0)) : NULL);
}

void map_file(void) {
    run_opener(mmap(NULL, PAGE, CODE, MAP_PRIVATE, fill(empty_file(), 0), 0));
}

// Neither page holds a whole sequence.
void map_across_edge(void) {
    int file = fill(empty_file(), PAGE - BEFORE_EDGE);
    char *first = mmap(NULL, 2L * PAGE, PROT_NONE, FRESH, -1, 0);
    REQUIRE(mmap(first, PAGE, CODE, MAP_PRIVATE | MAP_FIXED, file, 0) == first);
    void *second = mmap(first + PAGE, PAGE, CODE, MAP_PRIVATE | MAP_FIXED, file, PAGE);
    run_opener(second == MAP_FAILED ? NULL : first + PAGE - BEFORE_EDGE);
}

void load_library(void) {
    void *library = dlopen("./libopener.so", RTLD_NOW);
    run_opener(library ? dlsym(library, "open_keys") : NULL);
}

void load_clean_code(void) {
    fact("library", dlopen("libm.so.6", RTLD_LAZY) != NULL);
    fact("converter", iconv_open("UTF-16", "UTF-8") != (iconv_t)-1);
    fact("beyond-end", mmap(NULL, 8L * PAGE, CODE, MAP_PRIVATE, empty_file(), 0) != MAP_FAILED);
}
