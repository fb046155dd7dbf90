//! Carries out a plan on ELF images.

#[macro_use]
mod copy;

pub mod checks;
pub mod domain;
pub mod gadgets;
pub mod mask;
pub mod moved;
mod mover;
mod record;
