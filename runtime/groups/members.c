// Follows threads from birth to exit, and across fork. A new thread inherits its parent's PKRU, so
// this stands in front of the functions that start one, and resets that before the program runs.
#include "groups.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <threads.h>
#include <time.h>
#include <unistd.h>

typedef int create_function(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

// A static program has no next definition, but has this one if it also has timer_create.
extern create_function __pthread_create __attribute__((weak));
static __attribute__((used)) __typeof__(timer_create) *const needs_pthread_create = timer_create;

static pthread_key_t exit_key;
static __thread bool is_probing, has_entered_to_fork;

bool members_are_caller(void) {
    return !book.members || (!book.members->next && book.members->holds == &holds);
}

int members_join(void) {
    if (holds.member) {
        // Another handler may have jumped out of the wait.
        change_state(holds.member, PARKED, IDLE);
        return 0;
    }
    struct member *member = book_allocate(sizeof *member);
    if (!member)
        return ENOMEM;
    if (!holds.is_exiting && pthread_setspecific(exit_key, &holds) != 0) {
        book_release(member, sizeof *member);
        return ENOMEM;
    }
    *member = (struct member){book.members, &holds, .id = gettid()};
    holds.member = book.members = member;
    holds.is_quick = sealed.quick_mask && !holds.is_exiting;
    return 0;
}

static void forget(struct member **link) {
    struct member *member = *link;
    access_drop(member->holds);
    member->holds->member = NULL;
    *link = member->next;
    book_release(member, sizeof *member);
}

void members_part(void) {
    for (int slot = 0; slot < KEYS; slot++)
        if (holds.levels[slot])
            return;
    for (struct member **link = &book.members; *link; link = &(*link)->next)
        if ((*link)->holds == &holds) {
            forget(link);
            // It stays among the kernel's threads for a while.
            book.were_all_members = false;
            return;
        }
}

static void on_thread_exit(void *own) {
    if (book_enter() != 0)
        return;
    holds.is_exiting = true;
    holds.is_quick = false;
    access_drop(own);
    book_leave(0);
}

static void before_fork(void) {
    has_entered_to_fork = book_enter() == 0;
}

static void after_fork(void) {
    if (has_entered_to_fork)
        book_leave(0);
}

static void in_child(void) {
    if (!has_entered_to_fork)
        return;
    for (struct member **link = &book.members; *link;)
        if ((*link)->holds == &holds) {
            (*link)->id = gettid();
            link = &(*link)->next;
        } else {
            forget(link);
        }
    book_leave(0);
}

struct start {
    void *(*function)(void *);
    thrd_start_t c11_function;
    void *argument;
};

static void *run(void *argument) {
    struct start start = *(struct start *)argument;
    free(argument);
    if (LOAD(sealed.is_ready))
        book_note_outermost();
    if (book_enter() == 0)
        book_leave(members_join());
    return start.function ? start.function(start.argument)
                          : (void *)(intptr_t)start.c11_function(start.argument);
}

static int create(pthread_t *id, const pthread_attr_t *attributes, struct start start) {
    if (is_probing)
        return ELIBACC;
    create_function *next = __pthread_create;
    if (!next)
        next = (create_function *)dlsym(RTLD_NEXT, "pthread_create");
    struct start *copy = next ? malloc(sizeof *copy) : NULL;
    if (!copy)
        return EAGAIN;
    *copy = start;
    int error = next(id, attributes, run, copy);
    if (error)
        free(copy);
    return error;
}

EXPORT int pthread_create(pthread_t *id, const pthread_attr_t *attributes,
                          void *(*function)(void *), void *argument) {
    return create(id, attributes, (struct start){.function = function, .argument = argument});
}

EXPORT int thrd_create(thrd_t *id, thrd_start_t function, void *argument) {
    int error = create(id, NULL, (struct start){.c11_function = function, .argument = argument});
    return !error ? thrd_success : error == ENOMEM ? thrd_nomem : thrd_error;
}

static void *do_nothing(void *argument) {
    return argument;
}

// Other stand-ins may come first, so only a call shows whether this one is on the way.
static bool sees_threads_start(void) {
    if (__pthread_create)
        return true;
    create_function *first = (create_function *)dlsym(RTLD_DEFAULT, "pthread_create");
    pthread_t id;
    is_probing = true;
    int result = first ? first(&id, NULL, do_nothing, NULL) : ENOSYS;
    is_probing = false;
    if (result == 0)
        pthread_join(id, NULL);
    return result == ELIBACC;
}

int members_start(bool must_see_threads) {
    static bool is_started;
    if (must_see_threads && !sees_threads_start())
        return ELIBACC;
    is_started = is_started || (pthread_key_create(&exit_key, on_thread_exit) == 0 &&
                                pthread_atfork(before_fork, after_fork, in_child) == 0);
    return is_started ? 0 : ENOMEM;
}
