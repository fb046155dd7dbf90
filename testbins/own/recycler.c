// Keeps keys and public notes in one pool with a free list, and serves a command on each line of
// its input. Built from this file alone. The pool's blocks are mappings with -DMAPPED, and with
// -DPREPARED the first is not made by the allocator.
//
//     note TEXT     keeps the text, and prints it in several ways
//     drop          gives the newest note back
//     rekey COUNT   loads the key that often, and gives the older ones back
//     where         the addresses of the key, the spare key, the reply and the newest note
//     reply OFFSET  planted bug: 16 bytes from there in the reply, which is no piece
//     quote OFFSET  planted bug: the same in the newest note
//     peek ADDRESS  planted bug: the same from anywhere
#include "cipher.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#define SEPARATE __attribute__((noipa))

enum { BLOCK_SIZE = 8192, PIECE_SIZE = 128, MOST_KEYS = 4096 };

struct session {
    struct cipher *cipher;
    char *spare_key;
    char *reply;
    char *note;
};

static char *next, *end;
static void *free_list;

static SEPARATE void *new_block(void) {
#ifdef MAPPED
    void *block =
        mmap(NULL, BLOCK_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
#else
    void *block = calloc(1, BLOCK_SIZE);
#endif
    if (!block || block == MAP_FAILED)
        exit(1);
    return block;
}

static SEPARATE void grow(void) {
    next = new_block();
    end = next + BLOCK_SIZE;
}

static SEPARATE void *take(size_t size) {
    void *piece = free_list;
    if (piece) {
        free_list = *(void **)piece;
        return piece;
    }
    if (next == end)
        grow();
    piece = next;
    next += size;
    return piece;
}

static SEPARATE void give_back(void *piece) {
    *(void **)piece = free_list;
    free_list = piece;
}

static SEPARATE void read_key(void *to, const char *path) {
    int file = open(path, O_RDONLY);
    if (read(file, to, KEY_SIZE) != KEY_SIZE)
        exit(1);
    close(file);
}

static SEPARATE void load(struct session *session, const char *path) {
    session->cipher = take(PIECE_SIZE);
    read_key(session->cipher->key, path);
    expand(session->cipher);
}

static SEPARATE void rekey(struct session *session, const char *path, size_t count) {
    static void *old[MOST_KEYS];
    for (size_t i = 0; i < count; i++) {
        old[i] = session->cipher;
        load(session, path);
    }
    while (count--)
        give_back(old[count]);
}

static SEPARATE void shout(char *text) {
    for (; *text; text++)
        *text = (char)(*text & ~' ');
}

static SEPARATE void keep(struct session *session, const char *text) {
    session->note = take(PIECE_SIZE);
    snprintf(session->note, PIECE_SIZE, "%s", text);
    shout(session->note);
}

static SEPARATE void print_note(const struct session *session) {
    size_t length = strlen(session->note);
    struct iovec parts[] = {{" ", 1}, {session->note, length}};
    if (write(STDOUT_FILENO, session->note, length) < 0 || writev(STDOUT_FILENO, parts, 2) < 0)
        exit(1);
    printf(" %c\n", session->note[0]);
}

static SEPARATE void print_words(uint64_t first, uint64_t second) {
    printf("%016lx%016lx\n", __builtin_bswap64(first), __builtin_bswap64(second));
}

#define PRINT_FROM(address) print_words(((uint64_t *)(address))[0], ((uint64_t *)(address))[1])

static SEPARATE void serve(struct session *session, const char *path) {
    char line[256];
    while (puts("ready"), fflush(stdout), fgets(line, sizeof line, stdin)) {
        line[strcspn(line, "\n")] = '\0';
        const char *rest = line + strcspn(line, " ");
        long number = strtol(rest, NULL, 0);
        if (!strncmp(line, "note ", 5)) {
            keep(session, rest + 1);
            print_note(session);
        } else if (!strcmp(line, "drop")) {
            give_back(session->note);
        } else if (!strncmp(line, "rekey ", 6)) {
            rekey(session, path, (size_t)number % MOST_KEYS);
        } else if (!strcmp(line, "where")) {
            printf("%p %p %p %p\n", (void *)session->cipher, (void *)session->spare_key,
                   (void *)session->reply, (void *)session->note);
        } else if (!strncmp(line, "reply ", 6)) {
            PRINT_FROM(session->reply + number);
        } else if (!strncmp(line, "quote ", 6)) {
            PRINT_FROM(session->note + number);
        } else if (!strncmp(line, "peek ", 5)) {
            PRINT_FROM(number);
        }
    }
}

int main(int count, char **arguments) {
    static struct session session;
    if (count != 2)
        return 2;
#ifdef PREPARED
    next = calloc(1, BLOCK_SIZE);
    end = next + BLOCK_SIZE;
#endif
    load(&session, arguments[1]);
    // So the notes start in a block without a key.
    for (size_t used = PIECE_SIZE; used < BLOCK_SIZE; used += PIECE_SIZE)
        take(PIECE_SIZE);
    session.spare_key = malloc(KEY_SIZE);
    read_key(session.spare_key, arguments[1]);
    session.reply = calloc(1, PIECE_SIZE);
    keep(&session, "first");
    serve(&session, arguments[1]);
    return 0;
}
