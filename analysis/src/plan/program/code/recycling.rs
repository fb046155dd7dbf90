//! Tells an allocator with a free list from one that only advances through its blocks.

use super::machine::Machine;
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
        let file = self.is_own(entry).then(|| self.file(entry));
        let found = file.and_then(|file| Some((file, file.cfg.function_at(entry.address())?)));
        let Some((file, function)) = found.filter(|_| depth > 0) else {
            return false;
        };
        let machine = Machine::new(&file.image).naming_loads();
        let Routine {
            notes,
            calls,
            returned,
            ..
        } = Routine::of(file, entry.member(), function, machine);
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
