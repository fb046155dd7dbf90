//! Which of the traced accesses meet protected memory, and so need the domain open.

use std::collections::BTreeSet;

use super::Secrets;
use super::rules::is_in_library_heap;
use crate::plan::Edge;
use crate::plan::program::code::{Callee, Code};
use crate::plan::program::pools::Pools;
use crate::plan::program::trace::Trace;
use crate::profile::Place;
use crate::profile::workload::Holder;

impl Secrets {
    /// Keeps the touches of all that ends up protected, which is more than what held secrets.
    pub fn find_touches(&mut self, code: &Code, trace: &Trace, library_tree: &[Edge]) {
        for (holder, touches) in &trace.workload.touches {
            if self.protects(code, trace, holder, library_tree) {
                let own = touches.iter().map(|touch| trace.touch(touch));
                self.touches.extend(own.filter(|touch| !touch.is_empty()));
            }
        }
        self.shared_pools = Pools::find(code, trace, self);
        let gated = &self.shared_pools.gated;
        let needed = BTreeSet::from_iter(self.touches.iter().flatten().copied());
        self.for_pools = &gated.iter().flatten().copied().collect() - &needed;
        self.touches.extend(gated.iter().cloned());
    }

    /// A pool's own memory may move with a neighbour, or share a rule with secrets.
    fn protects_arena(&self, code: &Code, allocator: Place) -> bool {
        let callees = code
            .calls(allocator)
            .iter()
            .filter_map(|call| match call.callee {
                Callee::Own(callee) => Some(callee),
                _ => None,
            });
        let family: Vec<Place> = callees.chain([allocator]).collect();
        let references = self
            .variables
            .iter()
            .zip(code.first..)
            .flat_map(|(all, file)| {
                let references = all.moved.iter().flat_map(|moved| &moved.references);
                references.map(move |&at| Place::new(file, at))
            });
        let mut places = references.chain(self.rules.iter().flatten().map(|at| at.call()));
        places.any(|at| code.owner(at).is_some_and(|owner| family.contains(&owner)))
    }

    fn protects(&self, code: &Code, trace: &Trace, holder: &Holder, tree: &[Edge]) -> bool {
        match holder {
            Holder::Stream { .. } | Holder::StandardInput | Holder::Other(_) => false,
            Holder::SystemFrame => trace
                .workload
                .holders
                .get(holder)
                .is_some_and(|h| h.is_secret()),
            Holder::Environment(name) => self.environment.contains(name),
            Holder::Pool { allocator, .. }
                if trace
                    .place(*allocator)
                    .is_some_and(|at| self.protects_arena(code, at)) =>
            {
                true
            }
            Holder::Frame(at) => {
                let entry = trace.place(*at).and_then(|at| code.owner(at));
                entry.is_some_and(|entry| self.frames.contains(&entry))
            }
            Holder::Global { .. } | Holder::ThreadLocal { .. } => {
                self.has_moved(code, trace, holder)
            }
            _ => {
                let calls = trace.chain(holder);
                self.rule_for(&calls).is_some() || is_in_library_heap(code, tree, &calls)
            }
        }
    }
}
