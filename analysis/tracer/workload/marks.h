// Judges holders by the tags that lie in them.
#pragma once

#include "layout.h"

// Ranges lie within their spot.

// The range has been given tags.
void marks_gained(const struct spot *spot, uintptr_t start, uintptr_t end, uint8_t tags);
// The same, but its direct tags are as they were.
void marks_depends(const struct spot *spot, uintptr_t start, uintptr_t end);
// The range is about to lose its tags, although it was not sent.
void marks_losing(const struct spot *spot, uintptr_t start, uintptr_t end);
// Tagged bytes there, however few, are overwritten or given up, although they were not sent.
void marks_kept(const struct spot *spot, uintptr_t start, uintptr_t end);
// Clears the range, because it was sent or declared public.
void marks_sent(const struct spot *spot, uintptr_t start, uintptr_t end);
// Notes only that the range must be cleared when its frame or its object ends.
void marks_remember(const struct spot *spot, uintptr_t start, uintptr_t end);

void marks_release_frame(struct activation *frame);
void marks_release_object(struct object *object, uintptr_t start, uintptr_t end);
// The process ends, with all that it still holds.
void marks_finish(void);

// Like `shadow_fill` and `shadow_union`, but quick on large ranges.
void tags_fill(uintptr_t start, uintptr_t end, uint8_t tags);
uint8_t tags_union(uintptr_t start, uintptr_t end);
