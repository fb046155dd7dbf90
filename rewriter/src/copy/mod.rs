//! What the passes share that add a copy of every function to a file.

#[macro_use]
pub mod assembly;

pub mod link;
pub mod unwind;
