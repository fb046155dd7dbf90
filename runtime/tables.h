// The plan as the runtime reads it. `src/tables/` writes these structures.
#pragma once

#include <stdint.h>

enum { MOST_IMAGES = 64, PLAN_ID_SIZE = 32 };

// Each file of an output carries a version note in this form. Image 0 is the runtime, and its
// address is that of `struct tables`. Another's is that of `struct links`, or 0 if it has no gates.
#define NOTE_FORMAT "harden 1 plan %32s image %u at %lx"

// A page in each file with gates, which its stubs read.
struct links {
    intptr_t level_offset; // Of the thread's `level` from the thread pointer.
    void (*gate)(void);
    uint32_t pkru[5]; // The first five fields of `struct sealed`.
    void (*own_gate)(void);
    void (*setters[3])(void); // By level. Only an output that may run without keys has them.
    void (*branch)(void);     // Only a sandboxed library has it.
};

struct table_image {
    uint32_t first_place; // A place is this plus an address in the image. Place 0 is in none.
    uint32_t size;
    uint32_t is_protocol; // Its code is never to see long-term secrets.
    char soname[56];
};

struct table_gate {
    uint32_t address;
    uint8_t image;
    uint8_t flags;
    uint16_t lent_bytes; // Into the sandbox: how many bytes of stack arguments it takes.
};

// With this bit, the bytes of `lent_bytes` are an offset from the first argument and a length.
enum { WIPES_INSTEAD = 1 << 15 };

// An edge of a tree that decides, from return addresses, whether an allocation goes to a domain's
// heap. A node is a sorted run of edges. The root and other large nodes start with a heading, whose
// `place` is where their part of the index starts, and whose `next` is its size less one. Every
// allocation starts at the root, so that comes first: it takes a page or two, and stays in the
// caches.
struct table_edge {
    uint32_t place;
    uint32_t next;          // The first edge of the next node, or one of the two below.
    uint16_t frame_words;   // From the base register to the caller's stack pointer.
    int8_t saved_rbp_words; // From the caller's stack pointer; 0 if rbp is unchanged.
    uint8_t base_is_rbp : 1;
    uint8_t ends_node : 1;
    uint8_t inverts : 1; // The chains from this edge of the root are those that do not go there.
    uint8_t is_heading : 1;
};

enum { NODE_LEAF = 0, NODE_ROOT = 1 };

struct table_pages {
    uint32_t image;
    uint32_t address;
    uint32_t size;
};

// A PLT slot by which one library of the domain calls another, and so needs no stub.
struct table_shortcut {
    uint16_t image;
    uint16_t callee_image;
    uint32_t slot;
    uint32_t stub;
    uint32_t function;
};

// What `admission.c` knows of the code between two places. Sorted by fact, then by place.
struct table_permit {
    uint32_t start;
    uint32_t end;
    uint32_t fact; // One of the two below, or a site whose objects the code touched in the trace.
};

enum { PERMIT_UNSEEN = 1, PERMIT_KEY_OPERATION = 2 };

// The permits start with those of this fact: public bytes in each object of the site at `start`.
// The low half of `end` is their offset, and the high half their size.
enum { PERMIT_FIELD = 0 };

// Followed by that many of each, in this order. After the images comes one more, which is the input
// unless that is one of them. Each part of a tree's index is open-addressed, its size is a power of
// two, and its entries are the 16-bit distances of edges from the heading, or 0 where empty.
struct tables {
    uint32_t image_count;
    struct table_tree {
        uint32_t index_size;
        uint32_t edge_count;
    } trees[2];
    uint32_t gate_count;
    uint32_t pages_count;
    uint32_t shortcut_count;
    uint32_t permit_count;
    uint32_t log_name_size;
    char domain[32];
    char sources[144]; // The start of each stock file's hash, for the log.
};

// A file whose own code handles secrets. These count on from `image_count`; the input is the first.
struct own_file {
    uint32_t first_place;
    uint32_t size;
    uint32_t name;       // Offsets into the names. This is its name beside the runtime,
    uint32_t stock_path; // and this is empty unless the program opens it with `dlopen`.
};

// The facts of own permits; `own_admission.c` uses them.
enum {
    OWN_PERMIT_UNSEEN = 1,
    OWN_PERMIT_LOADS,
    OWN_PERMIT_PASSES,
    OWN_PERMIT_BRIEF,
    OWN_PERMIT_USES_POOL,
    OWN_PERMIT_FEEDS_POOL,
};

// Comes after the log's name, aligned to four bytes. Then follow the files, a tree's index and
// edges, the permits, and the names.
struct own_tables {
    uint32_t file_count;
    struct table_tree tree;
    uint32_t permit_count;
    uint32_t variables; // The names of the secret environment variables, up to an empty one.
    uint32_t reads_secret_input;
    int32_t thread_pages_offset; // From the thread pointer.
    uint32_t thread_pages_size;
};
