//! What counts as secret under masking, where one bit that repeats tells a host that bit.

use super::workload::{Holder, Workload};
use super::{Contents, Profile};

impl Contents {
    /// Without masks, a stretch of under `shortest` bytes passes for a length or a pointer.
    pub fn is_secret(self, shortest: u8, is_masked: bool) -> bool {
        self.longest_run >= shortest || (is_masked && self.dependent)
    }
}

impl Profile {
    /// Whether it is from before secret-dependent values were recorded.
    pub fn lacks_dependents(&self) -> bool {
        let objects = self.allocations.values().map(|objects| objects.contents);
        let mut all = objects.chain(self.secret_globals.values().copied());
        all.any(|held| held.tags.any() && !held.dependent)
    }
}

impl Workload {
    /// Likewise.
    pub fn lacks_dependents(&self) -> bool {
        let mut all = self.holders.values();
        all.clone().any(|held| held.is_secret()) && !all.any(|held| held.dependent)
    }

    /// The same, but each holder of a secret-dependent value is secret, unless all that it
    /// held was sent out. `is_library` says which of
    /// `files` are a model's.
    pub fn for_masking(&self, is_library: impl Fn(usize) -> bool) -> Self {
        let mut all = self.clone();
        for (holder, held) in &mut all.holders {
            let counts = match holder {
                // A library's output buffers also take a peer's data, which must stay apart from keys.
                Holder::Heap { calls, .. } if is_library(calls[0].member()) => !held.dependent_sent,
                Holder::SystemFrame => false,
                _ => held.dependent_kept || !held.dependent_sent,
            };
            held.copy |= held.dependent && counts;
        }
        all
    }
}
