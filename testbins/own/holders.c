// Keeps a key in the kind of memory that its first argument names, and serves a command on each
// line of its input. Built from this file alone.
//
//     mac TEXT      the keyed hash                           traced
//     where         the key's address, as another bug would  traced
//     reply COUNT   planted bug: that much of the reply      traced, with a small count
//     peek ADDRESS  planted bug: 32 bytes from there         never traced
//     dump ADDRESS  the same through the C library           never traced
//     check         a sum of the key, by a new function      never traced
//     save          the key, to the file `saved`             never traced
#include "cipher.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#define SEPARATE __attribute__((noinline))

enum { REPLY_SIZE = 64 };

// The key is reached through memory, where no static analysis follows it.
struct session {
    char *reply;
    struct cipher *cipher;
};

static char global_reply[REPLY_SIZE];
static struct cipher global_cipher;
static __thread struct cipher thread_cipher;
static _Alignas(16) char arena[4096];
static size_t arena_used;

SEPARATE void *take(size_t size) {
    void *piece = arena + arena_used;
    arena_used += (size + 15) & ~(size_t)15;
    return piece;
}

static SEPARATE void *allocate(size_t size) {
    void *object = malloc(size);
    if (!object)
        exit(1);
    return object;
}

static SEPARATE void load(struct cipher *cipher, const char *how, const char *path) {
    if (!strcmp(how, "stream")) {
        FILE *file = fopen(path, "r");
        if (!file || fread(cipher->key, 1, KEY_SIZE, file) != KEY_SIZE)
            exit(1);
    } else if (!strcmp(how, "environment")) {
        const char *value = getenv("HOLDER_KEY");
        if (!value)
            exit(1);
        memcpy(cipher->key, value, KEY_SIZE);
    } else {
        struct iovec halves[] = {{cipher->key, 16}, {cipher->key + 16, 16}};
        int file = open(path, O_RDONLY);
        if (readv(file, halves, 2) != KEY_SIZE)
            exit(1);
        close(file);
    }
    expand(cipher);
}

static void print_hex(const volatile char *bytes, size_t count) {
    for (size_t i = 0; i < count; i++)
        printf("%02x", (unsigned char)bytes[i]); // NOLINT(clang-analyzer-core.CallAndMessage)
    puts("");
}

SEPARATE void answer(struct session *session, const char *text) {
    snprintf(session->reply, REPLY_SIZE, "%08x", mac(session->cipher, text));
}

SEPARATE void check(struct session *session) {
    unsigned sum = 0;
    for (size_t i = 0; i < KEY_SIZE; i++)
        sum += session->cipher->key[i];
    printf("%u\n", sum);
}

SEPARATE void save(struct session *session) {
    int file = open("saved", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    printf("%zd\n", write(file, session->cipher->key, KEY_SIZE));
    close(file);
}

SEPARATE void serve(struct session *session) {
    char line[256];
    while (puts("ready"), fflush(stdout), fgets(line, sizeof line, stdin)) {
        line[strcspn(line, "\n")] = '\0';
        const char *rest = line + strcspn(line, " ");
        if (!strncmp(line, "mac ", 4)) {
            answer(session, rest + 1);
            puts(session->reply);
        } else if (!strcmp(line, "where")) {
            printf("%p %p\n", (void *)session->cipher, (void *)session->reply);
        } else if (!strncmp(line, "reply ", 6)) {
            print_hex(session->reply, strtoul(rest, NULL, 0));
        } else if (!strncmp(line, "peek ", 5)) {
            const volatile uint64_t *words = (void *)strtoul(rest, NULL, 0);
            printf("%016lx%016lx\n", __builtin_bswap64(words[0]), __builtin_bswap64(words[1]));
        } else if (!strncmp(line, "dump ", 5)) {
            printf("%.32s\n", (char *)strtoul(rest, NULL, 0));
        } else if (!strcmp(line, "check")) {
            check(session);
        } else if (!strcmp(line, "save")) {
            save(session);
        }
    }
}

static SEPARATE void serve_from_frame(struct session *session, const char *path) {
    struct cipher cipher;
    load(&cipher, "frame", path);
    session->cipher = &cipher;
    serve(session);
    session->cipher = NULL;
}

int main(int count, char **arguments) {
    if (count != 3)
        return 2;
    const char *kind = arguments[1];
    struct session *session = allocate(sizeof *session);
    session->reply = allocate(REPLY_SIZE);
#ifdef IN_MAIN
    struct cipher in_main;
#endif
    if (!strcmp(kind, "frame")) {
        serve_from_frame(session, arguments[2]);
        free(session);
        return 0;
    }
    if (!strcmp(kind, "global")) {
        *session = (struct session){global_reply, &global_cipher};
    } else if (!strcmp(kind, "thread")) {
        session->cipher = &thread_cipher;
    } else if (!strcmp(kind, "shared")) {
        session->cipher = mmap(NULL, sizeof(struct cipher), PROT_READ | PROT_WRITE,
                               MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    } else if (!strcmp(kind, "pool")) {
        memset(take(24), 1, 24);
        session->reply = take(REPLY_SIZE);
        session->cipher = take(sizeof(struct cipher));
        memset(take(40), 1, 40);
#ifdef IN_MAIN
    } else if (!strcmp(kind, "main")) {
        session->cipher = &in_main;
#endif
    } else {
        session->cipher = allocate(sizeof(struct cipher));
    }
    memset(session->reply, 0, REPLY_SIZE);
    load(session->cipher, kind, arguments[2]);
    serve(session);
    free(session);
    return 0;
}
