//! Recovers functions, control flow and liveness from stripped x86-64 code.
