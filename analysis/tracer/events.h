// The one lock, and the events that both clients treat alike.
#pragma once

#include "thread.h"

void events_start(void);

void events_lock(void);
void events_unlock(void);
// Takes the lock, and brings the tags up to date with what the thread has run. NULL if the thread
// is not known.
struct thread *events_begin(void *context);
