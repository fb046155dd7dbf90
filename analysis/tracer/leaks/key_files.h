// Recognises private keys in files.
#pragma once

#include "../workload/task.h"

// Whether a regular file holds a private key in PEM or DER.
bool key_files_holds_key(int file);
// The range was just read from `file`. If that is PEM, only the digits of a key keep their tags.
void key_files_clear_armour(int file, uintptr_t start, size_t size);
