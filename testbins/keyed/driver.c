// Linked into each program in this folder.
#include "driver.h"

#include <string.h>
#include <unistd.h>

// Allocates nothing, so it works on a heap that a planted bug has damaged.
void fact(const char *name, long value) {
    char line[80];
    int length = snprintf(line, sizeof line, "%s=%ld\n", name, value);
    REQUIRE(write(STDOUT_FILENO, line, length) == length);
}

long setting(const char *name) {
    const char *value = getenv(name);
    return value ? atol(value) : 0;
}

void *hidden(void *pointer) {
    __asm__ volatile("" : "+r"(pointer) : : "memory");
    return pointer;
}

char *filled(size_t size, int byte) {
    char *object = malloc(size);
    REQUIRE(object);
    return memset(object, byte, size);
}

bool holds_only(const void *object, size_t size, int byte) {
    const char *bytes = object;
    for (size_t i = 0; i < size; i++)
        if (bytes[i] != (char)byte)
            return false;
    return true;
}

uintptr_t place_of(const void *pointer) {
    return (uintptr_t)pointer & ~KEY_BITS;
}

char *allocate_at(uintptr_t place, size_t size) {
    static char *others[1 << 14];
    size_t count = 0;
    char *object;
    while (place_of(object = malloc(size)) != place) {
        REQUIRE(object && count < COUNT(others));
        others[count++] = object;
    }
    while (count)
        free(others[--count]);
    return object;
}

void overflow(void) {
    char *object = filled(32, 1);
    fact("object", (long)object);
    (void)*(volatile char *)hidden(object + 32);
    free(object);
}

int main(int count, char **words) {
    REQUIRE(count == 2);
    case_named(words[1])->run();
    return 0;
}
