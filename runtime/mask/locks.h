// Two shares cannot be read or written in one step, so among threads each stripe of masked memory
// has a sequence lock: a counter that is odd while a writer holds it. A reader takes no lock, and
// tries again if the counter has changed. Nobody waits for one lock while holding another.
#pragma once

// The low byte of an address is its place in its stripe.
#define STRIPE_BITS 8
#define STRIPE_SIZE 256

#define LOCK_BITS 10
#define LOCK_SIZE_BITS 6
// The golden ratio, which never gives two neighbouring stripes the same lock.
#define LOCK_HASH 0x61c88647
