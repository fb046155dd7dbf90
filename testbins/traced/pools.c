// Keeps the secret from the file `key`, and public data, in pieces of one array.
// Build: cc pools.c. Only `bump` is an allocator whose pieces could lie elsewhere.
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define APART __attribute__((noipa))

enum { SIZE = 32 };

_Alignas(16) char arena[4096];
static size_t used;
static void *free_list;

APART static void *bump(size_t size) {
    void *piece = arena + used;
    used += (size + 15) & ~(size_t)15;
    return piece;
}

APART static void *recycle(size_t size) {
    void *piece = free_list;
    if (piece) {
        free_list = *(void **)piece;
        return piece;
    }
    used += size;
    return arena + used - size;
}

APART static void give_back(void *piece) {
    *(void **)piece = free_list;
    free_list = piece;
}

APART static char *next_field(size_t size) {
    used += size;
    return arena + used - size;
}

APART static void read_file(const char *path, void *to) {
    if (read(open(path, O_RDONLY), to, SIZE) != SIZE)
        exit(1);
}

APART static int bumping(void) {
    read_file("other", bump(40));
    read_file("key", bump(SIZE));
    read_file("other", bump(SIZE));
    return 0;
}

APART static int recycling(void) {
    void *first = recycle(SIZE);
    read_file("key", recycle(SIZE));
    give_back(first);
    read_file("other", recycle(SIZE));
    return 0;
}

APART static int parsing(void) {
    read_file("key", arena);
    char first = *next_field(8);
    return first + *next_field(8) == 0;
}

int main(int argc, char **argv) {
    if (argc == 2 && !strcmp(argv[1], "bump"))
        return bumping();
    return argc == 2 && !strcmp(argv[1], "recycle") ? recycling() : parsing();
}
