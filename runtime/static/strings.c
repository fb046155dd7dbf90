// The C library's string functions, for the static runtime and for the tracers. A second C library
// in a traced process would tie those to the versions that DynamoRIO's private loader can start.
//
// None of these uses a vector register, so none leaves a secret in one. The barriers keep the
// compiler from turning a loop into a call of the function that it is in.
#include <stdint.h>
#include <string.h>

#define BARRIER() __asm__ volatile("" ::: "memory")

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

int memcmp(const void *first, const void *second, size_t size) {
    const unsigned char *one = first, *other = second;
    for (; size && *one == *other; one++, other++, size--)
        BARRIER();
    return size ? *one - *other : 0;
}

void explicit_bzero(void *to, size_t size) {
    memset(to, 0, size);
    BARRIER();
}

size_t strlen(const char *text) {
    size_t length = 0;
    for (; text[length]; length++)
        BARRIER();
    return length;
}

int strncmp(const char *first, const char *second, size_t most) {
    for (; most && *first && *first == *second; first++, second++, most--)
        BARRIER();
    return most ? (unsigned char)*first - (unsigned char)*second : 0;
}

int strcmp(const char *first, const char *second) {
    return strncmp(first, second, SIZE_MAX);
}

char *strchr(const char *text, int wanted) {
    for (; *text && *text != (char)wanted; text++)
        BARRIER();
    return *text == (char)wanted ? (char *)text : NULL;
}

char *strrchr(const char *text, int wanted) {
    for (size_t i = strlen(text) + 1; i-- > 0;)
        if (text[i] == (char)wanted)
            return (char *)text + i;
    return NULL;
}
