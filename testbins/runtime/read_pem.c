// Built with: cc @compile_flags.txt read_pem.c -lcrypto
// Opens a key file itself and lends OpenSSL the stream. Once it is closed, no copy of the key or
// of its text may be left in ordinary memory.
#include <openssl/pem.h>
#include <unistd.h>

int main(int count, char **words) {
    FILE *file = count == 2 ? fopen(words[1], "r") : NULL;
    if (!file || !PEM_read_PrivateKey(file, NULL, NULL, NULL) || fclose(file) != 0)
        return 1;
    char byte;
    return write(STDOUT_FILENO, "ready\n", 6) != 6 || read(STDIN_FILENO, &byte, 1) != 0;
}
