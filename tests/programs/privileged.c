// Linked with module.c. Prints its privileges and its mappings if `work` succeeds.
#include "maps.h"

#include <sys/auxv.h>
#include <unistd.h>

int work(void);

int main(void) {
    printf("secure %lu, user %u, group %u\n", getauxval(AT_SECURE), geteuid(), getegid());
    return work() ? print_maps() : 1;
}
