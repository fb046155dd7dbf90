// Tells what a descriptor stands for.
#pragma once

#include "settings.h"

// In the order of `DESTINATIONS` in `facts.rs`.
enum destination {
    TO_STANDARD_OUTPUT,
    TO_STANDARD_ERROR,
    TO_FILE,
    TO_PIPE,
    TO_LOCAL_SOCKET,
    TO_NETWORK,
    TO_DEVICE,
};

void files_start(void);
// The option that names it, or NULL. One that makes it public comes first.
struct source *files_source(int file);
// Notes that every option which names it has been of use.
void files_were_read(int file);
struct source *files_random_source(void);
enum destination files_destination(int file);

// The program has opened `path`, which may be a link with a name that an option matches.
void files_opened(int file, int folder, uintptr_t path);
// Before and after `chroot`.
void files_prepare_root(uintptr_t path);
void files_change_root(void);
// Whether `path` names the traced program.
bool files_is_program(int folder, const char *path);
