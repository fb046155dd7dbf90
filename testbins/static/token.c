// Built with: cc @compile_flags.txt token.c, and -static or -static-pie
// Prints a checksum of the variable TOKEN. Given a shell command, it then runs that twice: as a
// child, and in its own place. Both must get the variable.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int count, char **arguments) {
    unsigned sum = 0;
    for (const char *token = getenv("TOKEN"); token && *token; token++)
        sum = sum * 31 + *token;
    printf("%u\n", sum % 251);
    fflush(stdout);
    if (count < 2)
        return 0;
    if (system(arguments[1]) == 0) // NOLINT(cert-env33-c)
        execl("/bin/sh", "sh", "-c", arguments[1], NULL);
    return 1;
}
