//! Follows the pointers of a function back through their loads, to the variables where they begin.

use std::collections::{BTreeSet, HashMap, HashSet};

use harden_elf::Vaddr;

use super::{Code, Source, Value};
use crate::profile::Place;

impl Code {
    /// Each access through a loaded pointer, with a variable from which loads lead to it.
    pub fn origins(&self, entry: Place) -> BTreeSet<(Place, Place)> {
        let Some(routine) = self.with_named_loads(entry) else {
            return BTreeSet::new();
        };
        let here = |address| Place::new(entry.member(), Vaddr(address));
        let mut pointers: HashMap<u64, Value> = HashMap::new();
        for &(at, value) in &routine.notes.accesses {
            let known = pointers.entry(at.0).or_default();
            *known = known.or(value);
        }
        let mut found = BTreeSet::new();
        for (&access, pointer) in &pointers {
            let mut seen = HashSet::new();
            let mut waiting = Vec::from_iter(pointer.sources().map(|at| (at, false)));
            while let Some((at, is_loaded)) = waiting.pop() {
                match routine.notes.sources.get(&at) {
                    Some(&Source::Global(word)) => found.extend([(here(access), here(word))]),
                    Some(&Source::Address(start)) if is_loaded => {
                        found.extend([(here(access), here(start))]);
                    }
                    None if seen.insert(at) => {
                        let earlier = pointers.get(&at).into_iter().flat_map(Value::sources);
                        waiting.extend(earlier.map(|at| (at, true)));
                    }
                    _ => {}
                }
            }
        }
        found
    }
}
