// A key store with a group for each user, so that a bug in serving one reaches no other's key.
#include "example.h"

#include <sys/random.h>

enum { USERS = 100, KEY_SIZE = 32 };

static unsigned char *keys[USERS];

static void enrol(unsigned user) {
    check(harden_group_map(user, 0, NULL));
    check(harden_group_alloc(user, KEY_SIZE, (void **)&keys[user]));
    check(harden_group_begin(user, PROT_READ | PROT_WRITE));
    if (getrandom(keys[user], KEY_SIZE, 0) != KEY_SIZE)
        exit(2);
    check(harden_group_end(user));
}

// Stands for a real cipher.
static void apply_pad(unsigned user, const unsigned char *key, unsigned char *message) {
    check(harden_group_begin(user, PROT_READ));
    for (int i = 0; i < KEY_SIZE; i++)
        message[i] ^= key[i];
    check(harden_group_end(user));
}

int main(int argc, char **argv) {
    bool is_unprotected = start(argc, argv);
    unsigned char message[KEY_SIZE] = "round trips work";
    for (unsigned user = 0; user < USERS; user++) {
        enrol(user);
        if (is_unprotected)
            check(harden_group_protect(user, PROT_READ));
        apply_pad(user, keys[user], message);
    }
    for (unsigned user = 0; user < USERS; user++)
        apply_pad(user, keys[user], message);
    puts((char *)message);

    // The bug: one user's request reads another's key.
    apply_pad(USERS - 1, keys[USERS - 2], message);
    puts("the bug succeeded");
    return 0;
}
