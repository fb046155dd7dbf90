// Built with: cc @compile_flags.txt violations.c probe.c libtoy.so
// Touching protected memory aborts with one line, whatever handlers the program has. Other crashes
// end as they do in the stock build.
#include "probe.h"

#include <signal.h>
#include <string.h>
#include <unistd.h>

static const void *stack_copy;

static void note_copy(const void *copy) {
    stack_copy = copy;
}

static void handle(int number, siginfo_t *info, void *context) {
    (void)context;
    fact("handled", number);
    fact("address", (long)info->si_addr);
    _exit(0);
}

static void install_handlers(void) {
    struct sigaction action = {.sa_sigaction = handle, .sa_flags = SA_SIGINFO};
    if (getenv("HANDLERS"))
        REQUIRE(sigaction(SIGSEGV, &action, NULL) == 0 && sigaction(SIGABRT, &action, NULL) == 0);
}

static const void *chosen_secret(void) {
    const char *place = getenv("PLACE");
    install_handlers();
    toy_lend(key, note_copy);
    REQUIRE(place);
    return !strcmp(place, "heap") ? key : !strcmp(place, "stack") ? stack_copy : toy_remember(key);
}

__attribute__((noinline)) char read_byte(const volatile char *address) {
    return *address;
}

static void direct_read(void) {
    fact("byte", read_byte(chosen_secret()));
}

static void copy(void) {
    static volatile size_t size = TOY_KEY_SIZE;
    char bytes[TOY_KEY_SIZE];
    memcpy(bytes, chosen_secret(), size);
    fact("byte", read_byte(bytes));
}

static void direct_write(void) {
    *(volatile char *)chosen_secret() = 0;
}

static void read_in_handler(int number) {
    (void)number;
    _exit(read_byte(key) == 0);
}

static void raise_signal(const void *copy) {
    (void)copy;
    raise(SIGUSR1);
}

static void handler_read(void) {
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = read_in_handler}, NULL);
    toy_call(key, raise_signal);
}

static void crash_outside(void) {
    install_handlers();
    fact("byte", read_byte((char *)4096));
}

static void crash_inside(void) {
    install_handlers();
    toy_sign((void *)4096, 1);
}

static void sent_signal(void) {
    raise(SIGSEGV);
}

const struct test_case cases[] = {
    {"read", direct_read},
    {"memcpy", copy},
    {"handler-read", handler_read},
    {"write", direct_write},
    {"crash-outside", crash_outside},
    {"crash-inside", crash_inside},
    {"sent-signal", sent_signal},
    {0},
};
