//! Carries out a plan on ELF images.
