// Linked into each program in this folder: picks the case, and looks at the process from within.
#include "probe.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

void *key;

// Compared a byte at a time, so that searching makes no copy of what it looks for.
static volatile unsigned char inverted[TOY_KEY_SIZE];
static int sink[2];

void fact(const char *name, long value) {
    printf("%s=%ld\n", name, value);
}

bool is_readable(const void *address) {
    int error = errno;
    char byte;
    bool readable = write(sink[1], address, 1) == 1 && read(sink[0], &byte, 1) == 1;
    errno = error;
    return readable;
}

long pieces_in(const void *start, size_t size) {
    const unsigned char *bytes = start;
    long count = 0;
    for (size_t at = 0; at + 8 <= size; at++) {
        for (size_t piece = 0; bytes[at] && piece < TOY_KEY_SIZE; piece += 8) {
            size_t same = 0;
            while (same < 8 && (bytes[at + same] ^ inverted[piece + same]) == 0xff)
                same++;
            count += same == 8;
        }
    }
    return count;
}

struct mapping {
    char *start, *end;
    char access[5];
    char flags[256];
};

static bool next_mapping(FILE *smaps, struct mapping *mapping) {
    char line[4352];
    if (!fgets(line, sizeof line, smaps))
        return false;
    REQUIRE(sscanf(line, "%p-%p %4s", (void **)&mapping->start, (void **)&mapping->end,
                   mapping->access) == 3);
    while (fgets(line, sizeof line, smaps) && sscanf(line, "VmFlags:%255[^\n]", mapping->flags) < 1)
        continue;
    return true;
}

static FILE *open_smaps(void) {
    // A buffer from the heap could overwrite a freed copy of the key before it is found.
    static char buffer[4096];
    FILE *smaps = fopen("/proc/self/smaps", "r");
    REQUIRE(smaps && setvbuf(smaps, buffer, _IOFBF, sizeof buffer) == 0);
    return smaps;
}

long readable_pieces(void) {
    FILE *smaps = open_smaps();
    long count = 0;
    for (struct mapping at; next_mapping(smaps, &at);)
        if (at.access[1] == 'w' && is_readable(at.start))
            count += pieces_in(at.start, at.end - at.start);
    fclose(smaps);
    return count;
}

bool has_flag(const void *address, const char *flag) {
    FILE *smaps = open_smaps();
    bool found = false;
    for (struct mapping at; next_mapping(smaps, &at);)
        found |= (char *)address >= at.start && (char *)address < at.end && strstr(at.flags, flag);
    fclose(smaps);
    return found;
}

long mapped_kilobytes(void) {
    FILE *smaps = open_smaps();
    long size = 0;
    for (struct mapping at; next_mapping(smaps, &at);)
        size += at.access[0] == 'r' ? (at.end - at.start) / 1024 : 0;
    fclose(smaps);
    return size;
}

void run_in_thread(void *(*function)(void *)) {
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, function, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

void wait_until_asleep(const volatile int *thread_id) {
    for (char state = 0; state != 'S'; sched_yield()) {
        char path[64];
        snprintf(path, sizeof path, "/proc/self/task/%d/stat", *thread_id);
        FILE *file = fopen(path, "r");
        if (file)
            REQUIRE(fscanf(file, "%*d %*s %c", &state) == 1 && fclose(file) == 0);
    }
}

int main(int count, char **words) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    int file = open("key.inverted", O_RDONLY);
    REQUIRE(count == 2 && pipe(sink) == 0);
    REQUIRE(read(file, (void *)inverted, sizeof inverted) == sizeof inverted);
    const struct test_case *chosen = case_named(words[1]);
    key = toy_load("key");
    chosen->run();
    return 0;
}
