//! Tests against real tools: gcc builds the inputs, and the loader, strip, eu-elflint, gdb and ldd judge.

mod editing;
mod reading;
mod resolving;
mod shapes;
mod support;
mod thread_local;
mod unwinding;
