// Built with: cc @compile_flags.txt -fno-builtin heap.c driver.c
// What the allocator promises: all that the C library's does, clean memory and different keys.
#include "driver.h"

#include <errno.h>
#include <malloc.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, OLD = 0x5a };

static void fresh(void) {
    mallopt(M_MMAP_THRESHOLD, 16 * LARGE);
    long allocated = 0, grown = 0;
    for (size_t size = 40; size < 4 * LARGE; size += size / 2) {
        char *old = filled(size, OLD);
        filled(size, 0);
        free(old);
        char *object = malloc(size);
        allocated += memmem(object, size, "ZZZZZZZZ", 8) != NULL;
        object = realloc(memset(object, OLD, size), size / 2);
        object = realloc(object, size);
        size_t kept = size / 2 + GRANULE;
        grown += memchr(object + kept, OLD, size - kept) != NULL;
        free(object);
    }
    fact("allocated", allocated);
    fact("grown", grown);
}

static int by_place(const void *first, const void *second) {
    uintptr_t one = place_of(*(char **)first), other = place_of(*(char **)second);
    return (one > other) - (one < other);
}

static void neighbours(void) {
    static char *objects[20000];
    bool is_used[256] = {0};
    long touching = 0, alike = 0, keys = 0;
    for (size_t round = 0; round < 8; round++) {
        for (size_t i = 0; i < COUNT(objects); i++) {
            if (objects[i] && i * 2654435761 >> (8 + round) & 1)
                continue;
            free(objects[i]);
            objects[i] = malloc(GRANULE << i % 6);
        }
        qsort(objects, COUNT(objects), sizeof *objects, by_place);
        for (size_t i = 1; i < COUNT(objects); i++) {
            uintptr_t key = (uintptr_t)objects[i] & KEY_BITS;
            uintptr_t end = place_of(objects[i - 1]) + malloc_usable_size(objects[i - 1]);
            bool touches = place_of(objects[i]) - end <= GRANULE;
            touching += touches;
            alike += touches && key == ((uintptr_t)objects[i - 1] & KEY_BITS);
            keys += !is_used[key >> 36];
            is_used[key >> 36] = true;
        }
    }
    fact("touching", touching);
    fact("alike", alike);
    fact("keys", keys);
}

static void address(void) {
    fact("object", (long)filled(1, 0));
}

static void use_and_free(void *object, size_t size, size_t alignment) {
    REQUIRE(object && (uintptr_t)object % alignment == 0);
    size_t usable = malloc_usable_size(object);
    REQUIRE(usable >= size && holds_only(memset(object, 1, usable), usable, 1));
    free(object);
}

static void family(void) {
    long sizes = 0;
    // NOLINTBEGIN(clang-analyzer-optin.portability.UnixAPI): an empty object must work too.
    for (size_t size = 0; size < 8 * LARGE; size += 1 + size / 3, sizes++) {
        use_and_free(malloc(size), size, GRANULE);
        char *zeros = calloc(size, 3);
        REQUIRE(holds_only(zeros, 3 * size, 0));
        use_and_free(zeros, 3 * size, GRANULE);
        use_and_free(reallocarray(NULL, size, 2), 2 * size, GRANULE);
        use_and_free(valloc(size), size, PAGE);
        use_and_free(pvalloc(size), (size + PAGE - 1) / PAGE * PAGE, PAGE);
    }
    // NOLINTEND(clang-analyzer-optin.portability.UnixAPI)
    for (size_t alignment = 8; alignment <= 8 * LARGE; alignment *= 2) {
        for (size_t size = 1; size < 4 * LARGE; size *= 23) {
            void *object = NULL;
            REQUIRE(posix_memalign(&object, alignment, size) == 0);
            use_and_free(aligned_alloc(alignment, size), size, alignment);
            use_and_free(memalign(alignment, size), size, alignment);
            use_and_free(object, size, alignment);
        }
    }
    fact("sizes", sizes);
}

static void resizing(void) {
    size_t size = 1;
    char *object = filled(size, 7);
    for (int step = 0; step < 80; step++) {
        size_t next = step < 40 ? size + size / 2 + 1 : size - size / 3;
        object = realloc(object, next);
        REQUIRE(object && holds_only(object, size < next ? size : next, 7));
        memset(object, 7, size = next);
    }
    fact("emptied", !realloc(object, 0)); // NOLINT: the C library frees the object.
}

#define REFUSED(call) (errno = 0, !hidden(call) && errno == ENOMEM)

static void impossible(void) {
    size_t huge = (size_t)hidden((void *)-8);
    void *object = filled(100, 7);
    fact("malloc", REFUSED(malloc(huge)) && REFUSED(malloc(huge / 4)));
    fact("calloc", REFUSED(calloc(huge / 2 + 5, 2)));
    fact("memalign", REFUSED(memalign(PAGE, huge - PAGE)));
    fact("realloc", REFUSED(realloc(hidden(object), huge)));
    fact("reallocarray", REFUSED(reallocarray(hidden(object), huge / 2 + 5, 2)));
    fact("posix_memalign", posix_memalign(&object, 24, 8) == EINVAL);
    fact("kept", holds_only(object, 100, 7));
    errno = EDOM;
    free(object);
    free(NULL);
    fact("errno", errno == EDOM);
}

// Objects pass between the program and code that is not rewritten, and through the kernel.
static void shared_with_libc(void) {
    char *text, *line = malloc(2);
    size_t size, room = 2;
    FILE *stream = open_memstream(&text, &size);
    fprintf(stream, "%5000d\n", 1);
    fclose(stream);
    int ends[2];
    REQUIRE(pipe(ends) == 0 && write(ends[1], text, size) == (long)size && close(ends[1]) == 0);
    stream = fdopen(ends[0], "r");
    fact("line", getline(&line, &room, stream));
    fact("length", (long)strlen(line));
    fclose(stream);
    use_and_free(text, size, GRANULE);
    use_and_free(line, room, GRANULE);
    use_and_free(realpath("/", NULL), 2, GRANULE);
}

// As hand-written string functions do: whole aligned blocks, which never cross a page.
static size_t length_by_blocks(const char *text) {
    const char *block = (const char *)((uintptr_t)text & -32);
    for (uint32_t wanted = ~0U << (text - block);; block += 32, wanted = ~0U) {
        uint32_t zeros;
        __asm__("vpxor %%xmm0, %%xmm0, %%xmm0\n vpcmpeqb %1, %%ymm0, %%ymm0\n"
                "vpmovmskb %%ymm0, %0\n vzeroupper"
                : "=r"(zeros)
                : "m"(*(const char(*)[32])block)
                : "xmm0");
        if (zeros & wanted)
            return block + __builtin_ctz(zeros & wanted) - text;
    }
}

static void aligned_reads(void) {
    long total = 0;
    for (size_t size = 1; size <= 200; size++) {
        char *text = aligned_alloc(32, size);
        memset(text, 'a', size - 1);
        text[size - 1] = 0;
        total += (long)length_by_blocks(hidden(text));
    }
    fact("total", total);
}

// A limit that exceeds the object is no bug while the function stops short of it.
static void generous_limits(void) {
    char *text = strdup("fifteen letters");
    size_t limit = (size_t)hidden((void *)1000);
    fact("strnlen", (long)strnlen(text, limit));
    fact("strncmp", strncmp(text, "fifteen letters", limit));
    fact("memchr", (char *)memchr(text, 's', limit) - text);
    fact("strndup", (long)strlen(hidden(strndup(text, limit))));
    fact("nothing", memcpy(text + 16, text, limit - 1000) == text + 16);
    text[15] = '!';
    fact("unterminated", (long)strnlen(text, 16) + snprintf(NULL, 0, "%.16s", text));
    free(text);
}

// Allocates objects of SIZE bytes until that fails, or LIMIT of them.
static void exhaust(void) {
    size_t size = setting("SIZE");
    long count = 0, limit = setting("LIMIT");
    struct link {
        struct link *next;
        long number;
    } *last = NULL, *link;
    for (; count < limit && (link = malloc(size)); last = link)
        *link = (struct link){last, count++};
    fact("refused", count < limit && errno == ENOMEM);
    for (; last; last = link) {
        REQUIRE(last->number == --count);
        link = last->next;
        free(last);
    }
    fact("lost", count);
}

// Takes every mapping that the kernel allows before allocating.
static void exhaust_mappings(void) {
    for (int access = PROT_READ;
         mmap(0, PAGE, access, MAP_PRIVATE | MAP_ANON, -1, 0) != MAP_FAILED;)
        access ^= PROT_READ;
    exhaust();
}

const struct test_case cases[] = {
    {"fresh", fresh},
    {"neighbours", neighbours},
    {"address", address},
    {"family", family},
    {"resizing", resizing},
    {"impossible", impossible},
    {"shared-with-libc", shared_with_libc},
    {"aligned-reads", aligned_reads},
    {"generous-limits", generous_limits},
    {"exhaust", exhaust},
    {"exhaust-mappings", exhaust_mappings},
    {0},
};
