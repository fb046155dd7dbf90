// Keeps the program's signal handlers in a table, and installs `signal_entry` in their place.
//
// The kernel is told to block all signals, and the program's own mask is applied just before its
// handler runs. Otherwise a second signal could arrive while the first one's frame still lay on
// an alternate stack, or while the key was closed over the protected stack.
#include "signals.h"

static struct handler {
    handler_function *function;
    unsigned long mask;
    unsigned long flags;
} handlers[NSIG];

#define ALL_SIGNALS (~0UL)

static unsigned long bit_of(int number) {
    return 1UL << (number - 1);
}

// `sigfillset` leaves out the C library's own signals, so no program asks for this mask.
static bool is_our_mask(unsigned long mask) {
    return (mask | bit_of(SIGKILL) | bit_of(SIGSTOP)) == ALL_SIGNALS;
}

// The runtime sees these whether or not the program has a handler.
static bool is_watched(int number) {
    return number == SIGSEGV || (number == SIGTRAP && (IS_MASKED || runs_single_steps() ||
                                                       (sealed.own && sealed.own->permit_count)));
}

handler_function *handler_for(int number) {
    return __atomic_load_n(&handlers[number].function, __ATOMIC_ACQUIRE);
}

bool handler_gets_info(int number) {
    return handlers[number].flags & SA_SIGINFO || is_watched(number);
}

unsigned long handler_mask(int number) {
    return handlers[number].mask | (handlers[number].flags & SA_NODEFER ? 0 : bit_of(number));
}

// The kernel would also reset a handler for a fault that the runtime mends, so SA_RESETHAND is kept
// from it for the watched signals.
void handler_starts(int number) {
    struct kernel_action action;
    if (!is_watched(number) || !(handlers[number].flags & SA_RESETHAND) ||
        KERNEL(rt_sigaction, number, NULL, &action, sizeof action.mask) != 0)
        return;
    action.function = default_signal_entry;
    KERNEL(rt_sigaction, number, &action, NULL, sizeof action.mask);
}

static bool is_entry(const void *handler) {
    return handler == signal_entry || handler == default_signal_entry;
}

static bool is_function(const void *handler) {
    return handler != SIG_DFL && handler != SIG_IGN && handler != SIG_ERR && handler != SIG_HOLD;
}

// Records a handler, and returns what to give the kernel. The default action is not recorded: the
// child of a vfork sets it while it still shares this table.
static void *stand_in(int number, void *handler, unsigned long mask, unsigned long flags) {
    if (is_entry(handler))
        return handler;
    if (!is_function(handler))
        return is_watched(number) && handler == SIG_DFL ? (void *)default_signal_entry : handler;
    handlers[number].mask = mask;
    handlers[number].flags = flags;
    __atomic_store_n(&handlers[number].function, handler, __ATOMIC_RELEASE);
    return signal_entry;
}

static void *as_installed(void *entry, struct handler before) {
    return entry == signal_entry           ? (void *)before.function
           : entry == default_signal_entry ? (void *)SIG_DFL
                                           : entry;
}

static bool is_valid(int number) {
    return number > 0 && number < NSIG;
}

// For handlers that did not come through this file, such as the C library's own.
void handlers_adopt(int number) {
    struct kernel_action action;
    if (KERNEL(rt_sigaction, number, NULL, &action, sizeof action.mask) != 0 ||
        !is_function(action.function))
        return;
    if (action.function == signal_entry && !is_our_mask(action.mask))
        action.function = handler_for(number);
    action.function = stand_in(number, action.function, action.mask, action.flags);
    action.mask = ALL_SIGNALS;
    if (is_watched(number))
        action.flags = (action.flags | SA_SIGINFO) & ~(unsigned long)SA_RESETHAND;
    KERNEL(rt_sigaction, number, &action, NULL, sizeof action.mask);
}

EXPORT int sigaction(int number, const struct sigaction *action, struct sigaction *old) {
    if (!is_valid(number))
        return NEXT(sigaction)(number, action, old);
    struct handler before = handlers[number];
    struct sigaction ours;
    if (action) {
        ours = *action;
        ours.sa_sigaction =
            stand_in(number, action->sa_sigaction, action->sa_mask.__val[0], action->sa_flags);
        if (is_entry(ours.sa_sigaction))
            ours.sa_mask.__val[0] = ALL_SIGNALS;
        if (is_watched(number))
            ours.sa_flags = (int)((ours.sa_flags | SA_SIGINFO) & ~SA_RESETHAND);
    }
    if (NEXT(sigaction)(number, action ? &ours : NULL, old) != 0) {
        handlers[number] = before;
        return -1;
    }
    if (old) {
        if (is_watched(number) && !(old->sa_sigaction == signal_entry && before.flags & SA_SIGINFO))
            old->sa_flags &= ~SA_SIGINFO;
        if (old->sa_sigaction == signal_entry)
            old->sa_flags |= (int)(before.flags & SA_RESETHAND);
        if (is_our_mask(old->sa_mask.__val[0]))
            old->sa_mask.__val[0] = old->sa_sigaction == default_signal_entry ? 0 : before.mask;
        old->sa_sigaction = as_installed(old->sa_sigaction, before);
    }
    return 0;
}

static sighandler_t install(sighandler_t (*real)(int, sighandler_t), int number,
                            sighandler_t handler) {
    if (!is_valid(number))
        return real(number, handler);
    struct handler before = handlers[number];
    sighandler_t old = real(number, stand_in(number, handler, 0, 0));
    if (old == SIG_ERR)
        handlers[number] = before;
    else
        handlers_adopt(number);
    return as_installed(old, before);
}

#define OLDER_INTERFACE(name)                                                                      \
    EXPORT sighandler_t name(int number, sighandler_t handler) {                                   \
        return install(NEXT(name), number, handler);                                               \
    }

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
OLDER_INTERFACE(signal)
OLDER_INTERFACE(bsd_signal)
OLDER_INTERFACE(ssignal)
OLDER_INTERFACE(sysv_signal)
OLDER_INTERFACE(__sysv_signal) // NOLINT(bugprone-reserved-identifier): `signal` under strict ISO C.
OLDER_INTERFACE(sigset)

void handlers_start(void) {
    for (int number = 1; number < NSIG; number++) {
        handlers_adopt(number);
        struct sigaction action;
        if (is_watched(number) && sigaction(number, NULL, &action) == 0)
            sigaction(number, &action, NULL);
    }
}
