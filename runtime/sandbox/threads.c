// Closes each thread's stack, and gives a thread that enters the sandbox another.
//
// The top of a stack stays open: the first thread has its arguments and environment there, and any
// other its thread-local variables. So the program's frames start on the page below.
#include "sandbox.h"

#include <alloca.h>
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <threads.h>

enum {
    GUARD = 64 << 10,
    SMALLEST_STACK = 8 << 20,
    LARGEST_STACK = 1 << 30,
    SMALLEST_GAP = 128 << 20, // The kernel maps nothing this close to the first thread's stack.
};

static pthread_key_t exit_key;
static pthread_t first_thread;
static size_t stack_limit;
static __typeof__(&pthread_create) next_pthread_create;
static __typeof__(&thrd_create) next_thrd_create;

static size_t library_stack_size(void) {
    return stack_limit > SMALLEST_STACK && stack_limit < LARGEST_STACK ? page_of(stack_limit)
                                                                       : SMALLEST_STACK;
}

static size_t closed_size(void) {
    return GATE_STACK + page_of(sizeof(struct cell) + PAGE - 1);
}

//     | guard | the library's stack | guard | the gate's stack | the cell |
static size_t area_size(void) {
    return GUARD + library_stack_size() + GUARD + closed_size();
}

static struct cell *map_cell(void) {
    const int read_write = PROT_READ | PROT_WRITE;
    uintptr_t area = KERNEL(mmap, 0, area_size(), PROT_NONE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    struct bytes stack = {area + GUARD, area + GUARD + library_stack_size()};
    if (area == (uintptr_t)MAP_FAILED ||
        KERNEL(mprotect, stack.start, stack.end - stack.start, sandbox.stack_protection) != 0 ||
        !pages_close(stack.end + GUARD, closed_size(), read_write))
        stop_running("no room for the sandbox's stack; raise `ulimit -v` or use fewer threads");
    KERNEL(madvise, area, area_size(), MADV_NOHUGEPAGE);
    struct cell *cell = (struct cell *)(stack.end + GUARD + GATE_STACK);
    cell->own_stack = stack;
    pthread_setspecific(exit_key, cell);
    return cell;
}

// A handler may enter the sandbox first, and the thread must not get a second cell.
struct cell *cell_make(void) {
    const unsigned long all = ~0UL;
    unsigned long before;
    int error = errno;
    KERNEL(rt_sigprocmask, SIG_BLOCK, &all, &before, sizeof all);
    if (!side.cell)
        side.cell = map_cell();
    KERNEL(rt_sigprocmask, SIG_SETMASK, &before, NULL, sizeof all);
    errno = error;
    return side.cell;
}

// If another destructor enters the sandbox later, the thread gets a cell and comes here again.
static void release_cell(void *value) {
    struct cell *cell = value;
    // The thread may have ended inside, with no unwinder to take it through the gate.
    key_open();
    side.is_inside = false;
    struct byte_list none;
    none.count = 0;
    shutters_close(cell, &none);
    side.cell = NULL;
    KERNEL(munmap, cell->own_stack.start - GUARD, area_size());
}

// The bytes to skip, so that the frames which the caller goes on to make lie below `end`.
#define BELOW(end) alloca((uintptr_t)__builtin_frame_address(0) - (end) + 16)
#define KEEP(bytes) __asm__ volatile("" : : "r"(bytes) : "memory")

struct start {
    void *(*function)(void *);
    void *argument;
    bool is_librarys;
};

static void close_thread_stack(uintptr_t end) {
    pthread_attr_t attributes;
    void *low;
    size_t size;
    if (pthread_getattr_np(pthread_self(), &attributes) != 0)
        stop_running("no memory to close a thread's stack to the sandbox");
    pthread_attr_getstack(&attributes, &low, &size);
    pthread_attr_destroy(&attributes);
    // A stack that the program supplied may lie in its closed heap, or share a page with others.
    uintptr_t start = page_of((uintptr_t)low + PAGE - 1);
    pages_open(end, page_of((uintptr_t)low + size + PAGE - 1) - end, sandbox.stack_protection);
    if (!sandbox.tables->closes_stacks) {
        pages_open(start, end - start, sandbox.stack_protection);
        return;
    }
    if (!pages_close(start, end - start, sandbox.stack_protection))
        stop_running("cannot close a thread's stack to the sandbox; raise vm.max_map_count");
    side.stack = (struct bytes){start, end};
}

static void *start_thread(void *allocated) {
    struct start start = *(struct start *)allocated;
    free(allocated);
    uintptr_t end = page_of((uintptr_t)__builtin_frame_address(0));
    if (sandbox.key)
        close_thread_stack(end);
    void *skipped = BELOW(end);
    void *result =
        start.is_librarys ? ACROSS(start.function, start.argument) : start.function(start.argument);
    KEEP(skipped);
    return result;
}

struct creation {
    void *id;
    const pthread_attr_t *attributes;
    struct start start;
    bool is_standard; // As in `threads.h`.
};

static intptr_t create(const struct creation *creation) {
    struct start *start = malloc(sizeof *start);
    if (!start)
        return creation->is_standard ? thrd_nomem : EAGAIN;
    *start = creation->start;
    int error = creation->is_standard
                    ? next_thrd_create(creation->id, (void *)start_thread, start)
                    : next_pthread_create(creation->id, creation->attributes, start_thread, start);
    if (error)
        free(start);
    return error;
}

// Every thread starts outside, since the C library may give it a stack that is closed already.
static int create_outside(struct creation creation) {
    creation.start.is_librarys = side.is_inside;
    return (int)(side.is_inside ? (intptr_t)ACROSS(create, &creation) : create(&creation));
}

static int create_posix(pthread_t *id, const pthread_attr_t *attributes, void *(*function)(void *),
                        void *argument) {
    return create_outside((struct creation){id, attributes, {function, argument, false}, false});
}

static int create_standard(thrd_t *id, thrd_start_t function, void *argument) {
    return create_outside((struct creation){id, NULL, {(void *)function, argument, false}, true});
}

typedef int starter(void *main, int count, char **arguments, void *init, void *fini,
                    void *loader_fini, void *stack_end);
EXPORT starter __libc_start_main; // NOLINT(bugprone-reserved-identifier): it stands in for glibc's.

// NOLINTNEXTLINE(bugprone-reserved-identifier)
int __libc_start_main(void *main, int count, char **arguments, void *init, void *fini,
                      void *loader_fini, void *stack_end) {
    starter *next = dlsym(RTLD_NEXT, "__libc_start_main");
    uintptr_t end = page_of((uintptr_t)__builtin_frame_address(0));
    char *skipped = BELOW(end);
    *(volatile char *)skipped = 0;
    size_t room =
        stack_limit > SMALLEST_GAP && stack_limit != RLIM_INFINITY ? stack_limit : SMALLEST_GAP;
    struct bytes stack = {page_of(getauxval(AT_EXECFN) - room) + PAGE, end};
    if (sandbox.tables->closes_stacks) {
        if (!pages_close(stack.start, end - stack.start, sandbox.stack_protection | PROT_GROWSDOWN))
            stop_starting("cannot close the stack to the sandbox");
        side.stack = stack;
    }
    int result = next(main, count, arguments, init, fini, loader_fini, stack_end);
    KEEP(skipped);
    return result;
}

// glibc takes the closed part of the first stack for another mapping, where the stack must end.
EXPORT int pthread_getattr_np(pthread_t id, pthread_attr_t *attributes) {
    static __typeof__(&pthread_getattr_np) next;
    if (!next)
        next = dlsym(RTLD_NEXT, "pthread_getattr_np");
    int error = next(id, attributes);
    struct rlimit limit;
    void *low;
    size_t size;
    if (error || id != first_thread || getrlimit(RLIMIT_STACK, &limit) != 0)
        return error;
    pthread_attr_getstack(attributes, &low, &size);
    uintptr_t top = (uintptr_t)low + size, mapped_top = page_of(getauxval(AT_EXECFN)) + PAGE;
    size = page_of((limit.rlim_cur < LARGEST_STACK ? limit.rlim_cur : LARGEST_STACK) -
                   (mapped_top - top));
    return pthread_attr_setstack(attributes, (void *)(top - size), size);
}

void sandbox_threads_start(void) {
    struct rlimit limit;
    getrlimit(RLIMIT_STACK, &limit);
    stack_limit = limit.rlim_cur;
    first_thread = pthread_self();
    if (pthread_key_create(&exit_key, release_cell) != 0)
        stop_starting("no thread-specific key is left");
    next_pthread_create = next_functions[NEXT_pthread_create];
    next_thrd_create = next_functions[NEXT_thrd_create];
    next_functions[NEXT_pthread_create] = create_posix;
    next_functions[NEXT_thrd_create] = create_standard;
}
