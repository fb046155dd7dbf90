// The few C library functions that the tracer needs. Linking a second C library into the traced
// process would tie the tracer to the versions that DynamoRIO's private loader can start.
#include <stddef.h>

void *memcpy(void *to, const void *from, size_t size) {
    void *next = to;
    __asm__ volatile("rep movsb" : "+D"(next), "+S"(from), "+c"(size) : : "memory");
    return to;
}

void *memset(void *to, int byte, size_t size) {
    void *next = to;
    __asm__ volatile("rep stosb" : "+D"(next), "+c"(size) : "a"(byte) : "memory");
    return to;
}

size_t strlen(const char *text) {
    const volatile char *end = text; // Or the compiler makes this loop a call to strlen.
    while (*end)
        end++;
    return end - text;
}

int strncmp(const char *left, const char *right, size_t most) {
    for (; most && *left && *left == *right; most--)
        left++, right++;
    return most ? (unsigned char)*left - (unsigned char)*right : 0;
}

int strcmp(const char *left, const char *right) {
    return strncmp(left, right, (size_t)-1);
}

int memcmp(const void *left, const void *right, size_t size) {
    const unsigned char *a = left, *b = right;
    for (; size && *a == *b; size--)
        a++, b++;
    return size ? *a - *b : 0;
}
