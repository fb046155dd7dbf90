//! Counts copies of a known secret in a running process.
