//! The builds of the runtime, each as the parts that it is linked from. `build.rs` reads this too.

/// An object file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The runtime itself. A build starts with this or one of the next two.
    Plain,
    /// The runtime for masked code.
    Masked,
    /// The runtime with the keyed heap in place of the protected one.
    Keyed,
    /// Makes the keyed heap the allocator of the whole process.
    KeyedAll,
    Sandbox,
    /// Closes the kernel's ways round keys.
    Lockdown,
    /// Uses page permissions where the output gets no keys.
    Fallback,
}

use Part::*;

/// The parts of each are in the order of [`Part`].
pub const BUILDS: [&[Part]; 12] = [
    &[Plain],
    &[Plain, Fallback],
    &[Plain, Lockdown],
    &[Plain, Sandbox],
    &[Plain, Sandbox, Fallback],
    &[Masked],
    &[Masked, Fallback],
    &[Masked, Lockdown],
    &[Keyed],
    &[Keyed, Fallback],
    &[Keyed, KeyedAll],
    &[Keyed, KeyedAll, Fallback],
];
