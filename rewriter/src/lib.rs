//! Carries out a plan on ELF images.

pub mod domain;
pub mod gadgets;
mod mover;
mod record;
