// Keys the pages that hold a thread's secret thread-local variables.
//
// They lie on the thread's ordinary stack, which the C library keeps for the next thread and then
// writes to. So they carry the key only from the thread's first gate until it ends.
#include "permissions.h"

#include <errno.h>
#include <sys/mman.h>

// By the number of each thread's protected stacks.
static char *keyed[MOST_STACKS];

static char *own_pages(void) {
    return (char *)__builtin_thread_pointer() + sealed.own->thread_pages_offset;
}

bool thread_pages_exist(void) {
    return sealed.own->thread_pages_size != 0;
}

void thread_pages_take(size_t index) {
    if (!thread_pages_exist())
        return;
    keyed[index] = own_pages();
    if (!pages_protect(CONNECTION, keyed[index], sealed.own->thread_pages_size))
        stop_running("cannot protect thread-local variables; raise vm.max_map_count");
    pages_lock(keyed[index], sealed.own->thread_pages_size);
}

// Fresh pages have neither the secrets nor the key.
void thread_pages_release(size_t index) {
    if (!keyed[index])
        return;
    int error = errno;
    permissions_forget(keyed[index], sealed.own->thread_pages_size);
    if (KERNEL(mmap, keyed[index], sealed.own->thread_pages_size, PROT_READ | PROT_WRITE,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == -1)
        stop_running("cannot discard thread-local variables; raise vm.max_map_count");
    errno = error;
    keyed[index] = NULL;
}

// The other threads are gone, and their stacks are free for new ones.
void thread_pages_after_fork(const bool *taken) {
    for (size_t index = 0; thread_pages_exist() && index < MOST_STACKS; index++) {
        if (taken[index] && keyed[index] == own_pages())
            pages_lock(keyed[index], sealed.own->thread_pages_size);
        else if (taken[index])
            thread_pages_release(index);
    }
}
