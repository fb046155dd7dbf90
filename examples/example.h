// Each example is built with: cc NAME.c -pthread $(pkg-config --cflags --libs harden)
// It does its work, and then commits a planted bug, which ends it with SIGSEGV. With the argument
// `unprotected` it opens its group to all, and the bug succeeds.
#pragma once

#include <harden.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline void check(int error) {
    if (error) {
        fprintf(stderr, "%s\n", harden_groups_strerror(error));
        exit(2);
    }
}

// Returns whether to leave the memory unprotected.
static inline bool start(int argc, char **argv) {
    setbuf(stdout, NULL);
    check(harden_groups_init(1, 0, HARDEN_GROUPS_FALLBACK));
    return argc > 1 && strcmp(argv[1], "unprotected") == 0;
}
