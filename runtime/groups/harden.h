/* Page groups: memory that is closed until a thread asks for it.
 *
 * A group is any number that the program chooses. Constants are safest, since no stray write can
 * change them. Rights are PROT_* bits; writing implies reading. Each function returns 0 or an errno
 * value, which harden_groups_strerror explains. Any thread may call any of them. */
#ifndef HARDEN_H
#define HARDEN_H

#include <stddef.h>
#include <sys/mman.h>

#ifdef __cplusplus
extern "C" {
#endif

#define HARDEN_API_VERSION 1

#if defined __GNUC__ && __GNUC__ >= 6 && !defined __clang__
#define HARDEN_QUICK __attribute__((noplt))
#else
#define HARDEN_QUICK
#endif

/* Use page permissions if there are no keys. Then one thread's access is every thread's. */
#define HARDEN_GROUPS_FALLBACK 1u
/* Use page permissions even if there are keys. */
#define HARDEN_GROUPS_PAGES 2u
/* Go on although the library cannot see threads start, as after dlopen. The program then must not
 * start a thread between a begin and its end. */
#define HARDEN_GROUPS_UNSEEN_THREADS 4u

/* Call this once, and best before starting threads. `eviction_rate`, from 0 to 1, is the share of
 * harden_group_protect's misses that take another group's key. `keys` is the most hardware keys to
 * take, from 3 to 15, or 0 for 12. */
int harden_groups_init(double eviction_rate, unsigned keys, unsigned flags);

/* Adds zeroed pages to a group. A new group is closed to all. With a size of 0, this only makes the
 * group, and `address` may be null. */
int harden_group_map(unsigned group, size_t size, void **address);
/* Discards a group, with all its pages and objects. */
int harden_group_unmap(unsigned group);

/* Gives the calling thread PROT_READ or PROT_READ | PROT_WRITE until the matching end. Pairs nest,
 * 32 deep for each group, and the innermost counts. */
HARDEN_QUICK int harden_group_begin(unsigned group, int rights);
HARDEN_QUICK int harden_group_end(unsigned group);

/* Sets the rights that every thread has, to which a begin adds. PROT_EXEC alone is execute-only. */
int harden_group_protect(unsigned group, int rights);

/* An object is zeroed, and aligned to 16 bytes. Neither call needs a begin. */
int harden_group_alloc(unsigned group, size_t size, void **object);
/* Wipes the object. Null is no error. */
int harden_group_free(unsigned group, void *object);

/* The cause and the fix, as a constant string. */
const char *harden_groups_strerror(int error);

#undef HARDEN_QUICK

#ifdef __cplusplus
}
#endif

#endif
