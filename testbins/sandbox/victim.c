// Built with: cc @compile_flags.txt victim.c libguest.so
// Keeps private text in each kind of memory, and sets off the bugs in `guest.c`. Takes `peek` or
// `poke` and the memory to aim at; `lent` is the harmless aim that a workload uses. With a third
// argument, it reads a secret from that file.
#include "guest.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SIZE = 32 };

static const char *action, *aim;
static char *heap, *copied, *mapped, *in_caller, *in_thread;
static char key[SIZE];
static volatile long checked;

long host_twice(long number) {
    return number;
}

static __attribute__((noinline)) char *keep(char *text) {
    memset(text, 'P', SIZE - 1);
    text[SIZE - 1] = '\0';
    return text;
}

static __attribute__((noinline)) void set_off(char *buffer, char *beside) {
    const char *names[] = {"heap", "copied", "mapped", "caller", "thread", "beside", "key"};
    char *targets[] = {heap, copied, mapped, in_caller, in_thread, beside, key};
    char *target = buffer;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        target = strstr(aim, names[i]) ? targets[i] : target;
    static char out[SIZE];
    if (!strcmp(action, "peek"))
        guest_peek(buffer, target - buffer, out, SIZE - 1);
    else
        guest_poke(buffer, target - buffer);
    puts(strcmp(action, "peek") ? target : out);
}

static __attribute__((noinline)) void from_stack(void) {
    char buffer[64] = "lent", beside[SIZE];
    set_off(buffer, keep(beside));
}

static __attribute__((noinline)) void from_heap(void) {
    char *buffer = calloc(1, SIZE);
    set_off(strcpy(buffer, "lent"), NULL); // NOLINT: it fits.
    free(buffer);
}

static __attribute__((noinline)) void leave_remains(void) {
    char deep[2000];
    memset(deep, 'P', sizeof deep);
    char *volatile freed = malloc(3000);
    memcpy(freed + 100, deep, sizeof deep);
    __asm__ volatile("" : : "r"(deep) : "memory");
    free(freed);
}

static void *wait_with_text(void *unused) {
    char text[SIZE];
    __atomic_store_n(&in_thread, keep(text), __ATOMIC_RELEASE);
    pause();
    return unused;
}

// With the key in its frame, this runs inside a domain, and enters the sandbox from there.
static __attribute__((noinline)) void use_key(void) {
    char copy[SIZE];
    memcpy(copy, key, SIZE);
    __asm__ volatile("" : : "r"(copy) : "memory");
    static long out;
    checked = guest_many(1, 2, 3, 4, 5, 6, 7, 8.0, &out) + guest_call_import(1) + out;
    __asm__ volatile("" : : "r"(copy) : "memory");
    if (checked != 7101 || memcmp(copy, key, SIZE) != 0)
        abort();
}

int main(int count, char **words) {
    action = words[1], aim = words[2];
    heap = keep(malloc(SIZE));
    copied = strdup(heap);
    mapped = keep(mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0));
    if (count > 3 && read(open(words[3], O_RDONLY), key, SIZE - 1) < 0)
        return 1;
    if (count > 3)
        use_key();
    char text[SIZE];
    in_caller = keep(text);
    pthread_t thread;
    if (strstr(aim, "thread"))
        pthread_create(&thread, NULL, wait_with_text, NULL);
    while (strstr(aim, "thread") && !__atomic_load_n(&in_thread, __ATOMIC_ACQUIRE))
        usleep(1000);
    if (!strcmp(action, "search")) {
        leave_remains();
        printf("%d\n", guest_finds('P'));
    } else if (strstr(aim, "-from-stack")) {
        from_stack();
    } else {
        from_heap();
    }
    in_caller = NULL;
    return 0;
}
