//! Carries out a plan on ELF images.

pub mod gadgets;
mod mover;
