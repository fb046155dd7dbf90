#include "facts.h"

#include "../store.h"
#include "../system.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { PACKET_WORDS = 4096, LONGEST_FACT = MAXIMUM_PATH + 32, OFFSET_BITS = 40 };
enum { LARGEST_CONFIGURATION = 256 << 20, HASHED_KEYS = 1 << 23 };

static file_t line;
static uint64_t packet[PACKET_WORDS];
static unsigned used;
static uint64_t *header;
static uint32_t image_keys[MOST_IMAGES];
static struct map pairs;

static void connect_to(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path)
        fail("the path of harden's socket is too long");
    memcpy(address.sun_path, path, strlen(path));
    long plain = SYSTEM_CALL(socket, AF_UNIX, SOCK_SEQPACKET);
    // DynamoRIO keeps the program from closing the descriptors that it opened itself.
    line = dr_open_file("/proc/self/stat", DR_FILE_READ);
    if (SYSTEM_CALL(connect, plain, &address, sizeof address) < 0 ||
        SYSTEM_CALL(dup3, plain, line, O_CLOEXEC) < 0)
        fail("cannot reach harden; a launcher works only while its workload runs");
    SYSTEM_CALL(close, plain);
}

void facts_start(const char *socket_path) {
    connect_to(socket_path);
    char *bytes = store_reserve(LARGEST_CONFIGURATION);
    size_t size = 0;
    for (;;) {
        long got = SYSTEM_CALL(read, line, bytes + size, LARGEST_CONFIGURATION - size);
        if (got <= 0 && got != -EINTR)
            break;
        size += got > 0 ? got : 0;
    }
    if (!size)
        fail("harden did not start this process; run the launcher from the workload itself");
    config_parse(bytes, size);
}

void facts_flush(void) {
    long sent = -EINTR;
    while (used && sent == -EINTR)
        sent = SYSTEM_CALL(sendto, line, packet, used * sizeof *packet, MSG_NOSIGNAL);
    // Nobody listens any more, so nobody would end this process either.
    if (used && sent < 0)
        SYSTEM_CALL(exit_group, 128 + SIGPIPE);
    used = 0;
}

void fact_begin(enum fact kind) {
    if (PACKET_WORDS - used < LONGEST_FACT)
        facts_flush();
    header = &packet[used++];
    *header = kind;
}

void fact_word(uint64_t number) {
    packet[used++] = number;
    *header += 1ULL << 32;
}

void fact_bytes(const void *bytes, size_t size) {
    for (size_t i = 0; i < size; i++)
        fact_word(((const uint8_t *)bytes)[i]);
}

void fact_send(enum fact kind, const uint64_t *words, unsigned count) {
    fact_begin(kind);
    for (unsigned i = 0; i < count; i++)
        fact_word(words[i]);
}

void fact_pair(enum fact kind, const struct instruction *first, const struct instruction *second) {
    uint64_t key = (uint64_t)kind << 56 | (uint64_t)first->id << 28 | (second ? second->id : 0);
    uint64_t *was_sent = map_at(&pairs, key);
    if (!*was_sent)
        FACT(kind, place_of(first), place_of(second));
    *was_sent = true;
}

void facts_name_image(unsigned image, bool is_configured) {
    const char *path = config.images[image].path;
    uint64_t hash = 0;
    for (const char *next = path; *next; next++)
        hash = hash_step(hash, *next);
    image_keys[image] = is_configured ? image : HASHED_KEYS + hash % HASHED_KEYS;
    FACT(FACT_FILE, image_keys[image], config.images[image].role);
    fact_bytes(path, strlen(path));
}

uint64_t fact_place(unsigned image, uint64_t offset) {
    return (uint64_t)image_keys[image] << OFFSET_BITS | offset % (1ULL << OFFSET_BITS);
}
