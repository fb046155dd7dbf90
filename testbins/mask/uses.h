// `uses.c` is built twice: into libtoy, where it gets a masked copy, and into the program, where it
// is foreign code. Either runs a use, by its name, on a frame of the library's.
#pragma once

#include "../runtime/probe.h"

enum { THREADS = 4 };

// `number` is that of the thread, or -1 before they start and THREADS after they end.
typedef void runner(const char *name, void *area, int number);
runner use_in_library, use_in_program;

void with_area(void (*function)(void *area));
