// Writes what one process saw, for `analysis/src/trace/records.rs` to read.
#pragma once

void output_write(void);
