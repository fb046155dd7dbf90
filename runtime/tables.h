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
// Edges lie in an open-addressed hash table, in which `node` 0 marks an empty entry.
struct table_edge {
    uint32_t node;
    uint32_t place;
    uint32_t next;
    uint16_t frame_words;   // From the base register to the caller's stack pointer.
    int8_t saved_rbp_words; // From the caller's stack pointer; 0 if rbp is unchanged.
    uint8_t base_is_rbp;
};

enum { NODE_PROTECT = 0, NODE_ROOT = 1 };

struct table_pages {
    uint32_t image;
    uint32_t address;
    uint32_t size;
};

// Followed by that many images, gates, edges and pages. The edge count is a power of two.
struct tables {
    uint32_t image_count;
    uint32_t gate_count;
    uint32_t edge_count;
    uint32_t pages_count;
    char domain[32];
};
