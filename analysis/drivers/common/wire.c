#include "wire.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { LARGEST_STATE = 64 << 10, LARGEST_FLIGHT = 32 << 10 };

void *new_state(void) {
    void *state = calloc(1, LARGEST_STATE);
    MUST(state != NULL);
    return state;
}

void wire_open(int ends[2], bool datagrams) {
    ZERO(socketpair(AF_UNIX, (datagrams ? SOCK_DGRAM : SOCK_STREAM) | SOCK_NONBLOCK, 0, ends));
}

void wire_close(const int ends[2]) {
    close(ends[0]);
    close(ends[1]);
}

long wire_send(int end, const void *bytes, size_t size) {
    // Tags do not follow a look-up in a table on the stack.
    volatile uint8_t same[256];
    for (size_t i = 0; i < sizeof same; i++)
        same[i] = i;
    static uint8_t public[LARGEST_FLIGHT];
    size = size < sizeof public ? size : sizeof public;
    for (size_t i = 0; i < size; i++)
    public[i] = same[((const uint8_t *)bytes)[i]];
    return send(end, public, size, 0);
}

long wire_receive(int end, void *bytes, size_t size) {
    return recv(end, bytes, size, 0);
}

long wire_receive_beside_secrets(int end, void *bytes, size_t size) {
    static uint8_t arrived[LARGEST_FLIGHT];
    long count = recv(end, arrived, size < sizeof arrived ? size : sizeof arrived, 0);
    if (count > 0)
        memcpy(bytes, arrived, count);
    return count;
}

void look_at_field(const void *bytes, size_t size) {
    MUST(write(-1, bytes, size) < 0);
}
