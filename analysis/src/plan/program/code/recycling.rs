//! Tells an allocator with a free list from one that only advances through its blocks.

use super::{Callee, Code, Routine, Source};
use crate::profile::Place;

/// How many calls deep a result is followed.
const DEPTH: usize = 4;

impl Code {
    /// Whether a function may return a pointer that it loaded, and never adds a size to.
    pub fn may_recycle(&self, entry: Place) -> bool {
        self.recycles_within(entry, DEPTH)
    }

    fn recycles_within(&self, entry: Place, depth: usize) -> bool {
        let Some(Routine {
            notes,
            calls,
            returned,
            ..
        }) = (depth > 0).then(|| self.with_named_loads(entry)).flatten()
        else {
            return false;
        };
        let was_kept = |source: u64| match calls.iter().find(|call| call.branch.at.0 == source) {
            Some(call) => {
                matches!(call.callee, Callee::Own(next) if self.recycles_within(next, depth - 1))
            }
            None => {
                !notes.advanced.contains(&source)
                    && matches!(notes.sources.get(&source), None | Some(Source::Global(_)))
            }
        };
        returned.loaded || returned.sources().any(was_kept)
    }
}
