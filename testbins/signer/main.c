// Built with: cc @compile_flags.txt *.c -s, and -static or -static-pie
//
//     signer keygen KEY                     writes a new key, and prints its public key
//     signer public KEY
//     signer sign KEY [--context TEXT] [--binary] < MESSAGE
//     signer verify PUBLIC SIGNATURE [--context TEXT] < MESSAGE
//     signer serve KEY                      prints "ready", and answers each line with a line
//
// The requests are `sign TEXT` and two with planted bugs: `echo COUNT` sends that many bytes of the
// request, however long it is, and `peek ADDRESS` sends what lies there.
#include "signer.h"

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

enum { REQUEST_SIZE = 256, EXIT_TROUBLE = 2 };

static void *checked(void *result, const char *what) {
    if (!result)
        err(EXIT_TROUBLE, "%s", what);
    return result;
}

static void print_hex(const uint8_t *bytes, size_t size) {
    for (size_t i = 0; i < size; i++)
        printf("%02x", bytes[i]);
    putchar('\n');
}

static void parse_hex(uint8_t *bytes, size_t size, const char *text) {
    for (size_t i = 0; i < size; i++)
        if (strlen(text) != 2 * size || sscanf(text + 2 * i, "%2hhx", &bytes[i]) != 1)
            errx(EXIT_TROUBLE, "expected %zu bytes in hexadecimal", size);
}

static void generate_key(const char *path) {
    uint8_t seed[BYTES];
    FILE *file = checked(fopen(path, "wx"), path);
    if (getrandom(seed, BYTES, 0) != BYTES || !fwrite(seed, BYTES, 1, file) || fclose(file) != 0)
        err(EXIT_TROUBLE, "%s", path);
}

static struct key *load_key(const char *path) {
    struct key *key = checked(malloc(sizeof *key), "key");
    FILE *file = checked(fopen(path, "r"), path);
    if (!fread(key->seed, BYTES, 1, file))
        errx(EXIT_TROUBLE, "%s: is too short for a key", path);
    fclose(file);
    key_expand(key);
    return key;
}

static void print_public(const char *path) {
    struct key *key = load_key(path);
    uint8_t public[BYTES];
    curve_multiply_base(public, key->scalar);
    print_hex(public, BYTES);
    free(key);
}

static char *read_all(size_t *size) {
    char *bytes = NULL;
    *size = 0;
    for (size_t room = BUFSIZ; !feof(stdin) && !ferror(stdin); room *= 2) {
        bytes = checked(realloc(bytes, room), "message");
        *size += fread(bytes + *size, 1, room - *size, stdin);
    }
    return bytes;
}

// It has nothing to do with the key, as most of a real program's code has not.
__attribute__((noinline)) static void peek(const char *digits) {
    uintptr_t address = 0;
    for (; *digits >= '0' && *digits <= '9'; digits++)
        address = 10 * address + (*digits - '0');
    for (size_t i = 0; address && i < BYTES; i++)
        printf("%02x", ((const uint8_t *)address)[i]);
    putchar('\n');
}

static void serve(const char *path) {
    char *request = checked(malloc(REQUEST_SIZE), "request");
    struct key *key = load_key(path);
    puts("ready");
    while (fflush(stdout) == 0 && fgets(request, REQUEST_SIZE, stdin)) {
        uint8_t signature[SIGNATURE_BYTES];
        size_t number;
        if (!strncmp(request, "sign ", 5)) {
            sign(signature, key, (struct message){"", request + 5, strcspn(request + 5, "\n")});
            print_hex(signature, sizeof signature);
        } else if (sscanf(request, "echo %zu", &number) == 1) {
            print_hex((const uint8_t *)request, number);
        } else if (!strncmp(request, "peek ", 5)) {
            peek(request + 5);
        } else {
            puts("unknown request");
        }
    }
    free(key);
    free(request);
}

static int handle_message(bool signs, char **operands) {
    struct message message = {.context = ""};
    bool is_binary = false;
    for (char **option = operands + (signs ? 1 : 2); *option; option++) {
        if (!strcmp(*option, "--binary"))
            is_binary = true;
        else if (!strcmp(*option, "--context") && option[1])
            message.context = *++option;
        else
            errx(EXIT_TROUBLE, "%s: unknown option", *option);
    }
    char *bytes = read_all(&message.size);
    message.bytes = bytes;
    uint8_t signature[SIGNATURE_BYTES];
    bool is_good = true;
    if (signs) {
        struct key *key = load_key(operands[0]);
        sign(signature, key, message);
        free(key);
        is_binary ? (void)fwrite(signature, 1, sizeof signature, stdout)
                  : print_hex(signature, sizeof signature);
    } else {
        uint8_t public[BYTES];
        parse_hex(public, sizeof public, operands[0]);
        parse_hex(signature, sizeof signature, operands[1]);
        is_good = verify(signature, public, message);
        puts(is_good ? "good" : "bad");
    }
    free(bytes);
    return !is_good;
}

int main(int count, char **arguments) {
    const char *command = count > 2 ? arguments[1] : "";
    if (!strcmp(command, "sign") || (!strcmp(command, "verify") && count > 3))
        return handle_message(!strcmp(command, "sign"), arguments + 2);
    if (!strcmp(command, "keygen"))
        generate_key(arguments[2]);
    if (!strcmp(command, "keygen") || !strcmp(command, "public"))
        print_public(arguments[2]);
    else if (!strcmp(command, "serve"))
        serve(arguments[2]);
    else
        errx(EXIT_TROUBLE, "give one of keygen, public, sign, verify and serve, with its operands");
    return 0;
}
