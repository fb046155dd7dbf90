//! Traces secrets into profiles, and turns profiles into plans.
//!
//! A [`Target`] is a program with its libraries. [`trace`] gives a [`Profile`] of what was seen in
//! them, and [`Plan::make`] decides from the two what to protect.

pub mod linked;
pub mod model;
pub mod plan;
pub mod profile;
mod sets;
mod target;
pub mod trace;
pub mod violations;

pub use model::Model;
pub use plan::Plan;
pub use profile::Profile;
pub use target::{C_LIBRARY, DYNAMIC_LINKER, Member, Sandboxed, Selection, Target, digest, shown};
