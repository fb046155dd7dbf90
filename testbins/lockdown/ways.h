// Each case tries one of the kernel's ways round keys, on this process and its throw-away key, and
// prints `open=1` if the way works.
#pragma once

#include "../runtime/probe.h"

#include <stdint.h>

enum { PAGE = 4096 };

static inline void *page_of(const void *address) {
    return (void *)((uintptr_t)address / PAGE * PAGE);
}

// memory.c
void proc_mem(void), proc_mem_of_thread(void), proc_mem_as_user(void), command_line(void);
void vm_read(void), vm_write(void), trace(void), ring(void), fault_handler(void), sampling(void);

// pages.c
void retag(void), retag_by_32_bit_entry(void), free_key(void), execute_only(void);
void map_over(void), unmap(void), move_over(void), attach_over(void), leave_out_of_child(void);

// code.c
void make_executable(void), map_writable_code(void), map_shared_code(void), imply_execute(void);
void map_file(void), map_across_edge(void), load_library(void), load_clean_code(void);

// frames.c
void edit_frame(void), drop_frame_state(void), damage_frame_state(void);
