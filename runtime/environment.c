// Moves the values of secret variables out of the environment that the kernel made.
//
// `NAME=` ends an ordinary page and the value starts a protected one. So `getenv` finds any
// variable with the domain closed, and only the value needs it open.
#include "own.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void move_value(char **entry, size_t name_size) {
    char *value = *entry + name_size;
    size_t size = 1;
    for (volatile char *at = value; *at; at++)
        size++;
    size_t front = (name_size + PAGE - 1) / PAGE * PAGE;
    char *start =
        mmap(NULL, front + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        stop_starting("no memory for a secret of the environment");
    char *moved = start + front;
    // Byte by byte, so that no vector register keeps a copy.
    for (volatile char *from = *entry, *to = moved - name_size; from < value + size; from++, to++) {
        *to = *from;
        *from = from < value ? *from : '\0';
    }
    if (!pages_protect(CONNECTION, moved, size))
        stop_starting("cannot protect a secret of the environment");
    pages_lock(moved, size);
    remember_protected(moved, size);
    *entry = moved - name_size;
}

void environment_start(void) {
    const char *name = sealed.own_names + sealed.own->variables;
    for (size_t length; (length = strlen(name)); name += length + 1)
        for (char **entry = environ; entry && *entry; entry++)
            if (!strncmp(*entry, name, length) && (*entry)[length] == '=')
                move_value(entry, length + 1);
}
