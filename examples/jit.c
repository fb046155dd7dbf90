// A JIT whose code every thread can run, and only the compiling thread can write.
#include "example.h"

#include <pthread.h>

enum { CODE = 1, CODE_SIZE = 4096 };

typedef int function(int);
static unsigned char *cache;

// Compiles a string such as "+3*5", for a function that applies those steps to its argument.
static void emit(unsigned char *code, const char *steps) {
    *code++ = 0x89, *code++ = 0xf8; // mov eax, edi
    for (; *steps; steps += 2) {
        *code++ = *steps == '+' ? 0x83 : 0x6b; // add eax, n; or imul eax, eax, n
        *code++ = 0xc0;
        *code++ = steps[1] - '0';
    }
    *code = 0xc3; // ret
}

static void *run(void *unused) {
    printf("(4 + 3) * 5 = %d\n", ((function *)cache)(4));
    return unused;
}

static void *scribble(void *unused) {
    *(volatile unsigned char *)cache = 0xc3;
    puts("the bug succeeded");
    return unused;
}

static void in_another_thread(void *(*work)(void *)) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, work, NULL) != 0 || pthread_join(thread, NULL) != 0)
        exit(2);
}

int main(int argc, char **argv) {
    bool is_unprotected = start(argc, argv);
    check(harden_group_map(CODE, CODE_SIZE, (void **)&cache));
    check(harden_group_protect(CODE, is_unprotected ? PROT_EXEC | PROT_WRITE : PROT_EXEC));

    check(harden_group_begin(CODE, PROT_READ | PROT_WRITE));
    emit(cache, "+3*5");
    check(harden_group_end(CODE));
    in_another_thread(run);

    // The bug: another thread writes to the cache during a compilation.
    check(harden_group_begin(CODE, PROT_READ | PROT_WRITE));
    in_another_thread(scribble);
    check(harden_group_end(CODE));
    return 0;
}
