// `uses.c` is built twice: into libtoy, where it gets a masked copy, and into the program, where it
// is foreign code. Either runs a use, by its name, on memory that the library has allocated.
#pragma once

#include "../runtime/probe.h"

enum { AREA_SIZE = 1 << 18, THREADS = 4 };

// `number` is that of the thread, or -1 before they start and THREADS after they end.
typedef void runner(const char *name, void *area, int number);
runner use_in_library, use_in_program;
