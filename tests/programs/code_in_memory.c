// Makes code of the kind that its argument names, prints its address, and waits for end of input.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE ((size_t)4096)

// Volatile, so that the compiler does not make an immediate of it.
static const volatile unsigned char wrpkru[] = {0x0f, 0x01, 0xef};

__asm__(".pushsection .text\n"
        ".p2align 12\n"
        ".type victim, @function\n"
        "victim: nop; nop; nop; ret\n"
        ".size victim, . - victim\n"
        ".p2align 12\n"
        ".popsection");
extern unsigned char victim[];

static void protect(void *start, size_t size, int rights) {
    if (mprotect(start, size, rights) != 0)
        abort();
}

static unsigned char *map(size_t size, int rights, int flags, int file) {
    void *start = mmap(NULL, size, rights, flags, file, 0);
    if (start == MAP_FAILED)
        abort();
    return start;
}

static unsigned char *plant(unsigned char *place) {
    for (size_t i = 0; i < sizeof wrpkru; i++)
        place[i] = wrpkru[i];
    return place;
}

static unsigned char *make(const char *kind) {
    unsigned char *pages = map(2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    if (strcmp(kind, "patched") == 0) {
        protect(victim, PAGE, PROT_READ | PROT_WRITE);
        plant(victim);
        protect(victim, PAGE, PROT_READ | PROT_EXEC);
        return victim;
    }
    if (strcmp(kind, "writable") == 0) {
        protect(pages, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC);
        return pages;
    }
    if (strcmp(kind, "aliased") == 0) {
        int file = memfd_create("code", 0);
        if (ftruncate(file, PAGE) != 0)
            abort();
        map(PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file);
        return map(PAGE, PROT_READ | PROT_EXEC, MAP_SHARED, file);
    }
    unsigned char *place = plant(strcmp(kind, "straddling") == 0 ? pages + PAGE - 1 : pages + PAGE);
    protect(pages, PAGE, PROT_READ | PROT_EXEC);
    protect(pages + PAGE, PAGE, PROT_EXEC);
    return place;
}

int main(int count, char **arguments) {
    if (count != 2)
        return 2;
    printf("%p\n", (void *)make(arguments[1]));
    return fflush(stdout) != 0 || getchar() != EOF;
}
