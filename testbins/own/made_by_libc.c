// Keeps a key in an object that the function which its first argument names makes, and prints a
// keyed hash. Built from this file alone.
#include "cipher.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SEPARATE __attribute__((noinline))

// This ends in a jump, so no return address is that of a call to `getdelim`.
SEPARATE ssize_t read_field(char **field, size_t *size, FILE *file) {
    return getdelim(field, size, ':', file);
}

SEPARATE char *load(const char *how, const char *path) {
    char *key = NULL, text[KEY_SIZE + 1] = "";
    size_t size = 0;
    FILE *file = fopen(path, "r");
    if (!file)
        exit(1);
    ssize_t length;
    if (!strcmp(how, "getline"))
        length = getline(&key, &size, file);
    else if (!strcmp(how, "getdelim"))
        length = read_field(&key, &size, file);
    else if ((length = read(fileno(file), text, KEY_SIZE)) > 0 && !strcmp(how, "asprintf"))
        length = asprintf(&key, "%s", text);
    else
        key = strdup(text);
    fclose(file);
    if (length != KEY_SIZE)
        exit(1);
    return key;
}

int main(int count, char **arguments) {
    char *key = count == 3 ? load(arguments[1], arguments[2]) : NULL;
    if (!key)
        return 1;
    struct cipher cipher;
    memcpy(cipher.key, key, KEY_SIZE);
    expand(&cipher);
    printf("%08x\n", mac(&cipher, "text"));
    free(key);
    return 0;
}
