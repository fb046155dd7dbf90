// Keeps a page under a protection key if it can get one, as a JIT compiler does.
#define _GNU_SOURCE
#include <stdio.h>
#include <sys/mman.h>

int main(void) {
    int access = PROT_READ | PROT_WRITE;
    volatile char *page = mmap(NULL, 1, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
    if (key >= 0 && (pkey_mprotect((void *)page, 1, access, key) || pkey_set(key, 0)))
        return 1;
    *page = 1;
    puts(key >= 0 ? "with a key" : "without a key");
    return 0;
}
