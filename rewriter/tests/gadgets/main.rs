//! Rewrites programs that hold WRPKRU and XRSTOR sequences, and runs them before and after.

mod data;
mod instructions;
mod planted;
mod shapes;
mod support;
mod system;
mod tampering;
