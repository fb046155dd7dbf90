// Built with: cc @compile_flags.txt lines.c -s
// One line reader for a key and for prompts, as in Listing 2 of the CryptoMPK paper. It prints
// where each line lies. The key's must be protected, and a prompt's must not.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define SEPARATE __attribute__((noinline))

enum { LONGEST_LINE = 128 };

SEPARATE char *read_line(int file) {
    char *line = malloc(LONGEST_LINE);
    if (!line)
        exit(1);
    int length = 0;
    while (length < LONGEST_LINE - 1 && read(file, line + length, 1) == 1 && line[length] != '\n')
        length++;
    line[length] = '\0';
    return line;
}

SEPARATE char *read_key(const char *path) {
    int file = open(path, O_RDONLY);
    char *key = read_line(file);
    close(file);
    return key;
}

SEPARATE char *prompt(void) {
    puts("ready");
    fflush(stdout);
    return read_line(STDIN_FILENO);
}

SEPARATE unsigned mix(const char *key, const char *text) {
    unsigned hash = 0;
    for (; *key; key++)
        hash = hash * 31 + (unsigned char)*key;
    for (; *text; text++)
        hash = hash * 31 + (unsigned char)*text;
    return hash;
}

int main(int count, char **arguments) {
    if (count != 2)
        return 2;
    char *key = read_key(arguments[1]);
    char *text;
    // Each line is kept, so that a test can look at it.
    while (*(text = prompt())) // NOLINT(clang-analyzer-unix.Malloc)
        printf("%p %p %u %s\n", (void *)key, (void *)text, mix(key, text), text);
    free(text);
    free(key);
    return 0;
}
