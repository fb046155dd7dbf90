//! Carries out a plan on ELF images.

pub mod domain;
pub mod gadgets;
pub mod mask;
mod mover;
mod record;
