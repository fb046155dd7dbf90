// Reads the key in FILE into the heap, and copies its start to a static buffer of the C library.
// Hardened, it must print the same length, and the C library must be left as it is.
//
//     cc borrower.c && ./a.out FILE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { COPIED = 16 };

int main(int count, char **words) {
    char *borrowed = ctime(&(time_t){0}); // NOLINT(cert-msc24-c,cert-msc33-c)
    char *key = calloc(1, COPIED + 1);
    if (count != 2 || !key || read(open(words[1], O_RDONLY), key, COPIED) != COPIED)
        abort();
    memcpy(borrowed, key, COPIED + 1);
    free(key);
    printf("%zu\n", strlen(borrowed));
    return 0;
}
