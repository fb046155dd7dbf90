// The plan as the runtime reads it. `src/tables.rs` writes these structures.
#pragma once

#include <stdint.h>

enum { MOST_IMAGES = 16, PLAN_ID_SIZE = 32 };

// The runtime and each library of the domain carry a version note in this form. Image 0 is the
// runtime, and its address is that of `struct tables`; a library's is that of `struct links`.
#define NOTE_FORMAT "harden 1 plan %32s image %u at %lx"

// A page in each library, which its stubs read.
struct links {
    intptr_t inside_offset; // Of the thread's `inside` flag from the thread pointer.
    void (*gate)(void);
};

struct table_image {
    uint32_t first_place; // A place is this plus an address in the image. Place 0 is in none.
    uint32_t size;
    char soname[56];
};

struct table_gate {
    uint32_t address;
    uint8_t image;
    uint8_t flags;
    uint16_t lent_bytes;
};

// An edge of the tree that decides, from return addresses, whether an allocation is protected.
// A node is a run of edges. Every allocation starts at the root, so the root's edges come first and
// have a hash index: together they take a page or two, and stay in the caches.
struct table_edge {
    uint32_t place;
    uint32_t next;          // The first edge of the next node, or one of the two below.
    uint16_t frame_words;   // From the base register to the caller's stack pointer.
    int8_t saved_rbp_words; // From the caller's stack pointer; 0 if rbp is unchanged.
    uint8_t base_is_rbp : 1;
    uint8_t ends_node : 1;
};

enum { NODE_PROTECT = 0, NODE_ROOT = 1 };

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

// Followed by that many of each, in this order. The index is open-addressed, its size is a power of
// two, and its entries are 16-bit edge numbers, or 0 where empty.
struct tables {
    uint32_t image_count;
    uint32_t index_size;
    uint32_t edge_count;
    uint32_t gate_count;
    uint32_t pages_count;
    uint32_t shortcut_count;
    char domain[32];
};
