//! What sandboxed libraries touched of the program's memory under the user's workloads.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Place;
use super::workload::Holder;

/// What a function of the library did with one of its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Way {
    /// It was given a pointer to the stack there, whether or not it followed that.
    PointsToStack,
    Followed,
    /// It followed the pointer in this word of what the argument points to.
    Field(u8),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Loans {
    /// For each trace that had any, the sorted SONAMEs of its sandboxed libraries.
    pub sandboxed: BTreeSet<Vec<String>>,
    /// The objects and mappings that were touched, and the others of the same traces.
    pub lent: BTreeSet<Holder>,
    pub unlent: BTreeSet<Holder>,
    /// A function's frame, and touched bytes that count from its caller's stack pointer.
    pub lent_frames: BTreeSet<(Place, i32, i32)>,
    /// The frames that were touched from another thread.
    pub shared_frames: BTreeSet<Place>,
    /// An exported function and the index of an argument.
    pub ways: BTreeSet<(Place, u8, Way)>,
}

impl Loans {
    /// Ends a trace in which these were all the holders.
    pub fn finish<'a>(&mut self, sandboxed: Vec<String>, all: impl Iterator<Item = &'a Holder>) {
        self.sandboxed.insert(sandboxed);
        let objects = all.filter(|h| matches!(h, Holder::Heap { .. } | Holder::Mapping { .. }));
        self.unlent = objects
            .filter(|h| !self.lent.contains(h))
            .cloned()
            .collect();
    }

    pub(super) fn add(&mut self, other: Self, new: &mut dyn FnMut(usize, u64) -> usize) {
        self.sandboxed.extend(other.sandboxed);
        (self.lent).extend(other.lent.into_iter().map(|holder| holder.renumber(new)));
        (self.unlent).extend(other.unlent.into_iter().map(|holder| holder.renumber(new)));
        let mut place = |at: Place| Place(new(at.0, at.1), at.1);
        for (at, low, high) in other.lent_frames {
            self.lent_frames.insert((place(at), low, high));
        }
        (self.shared_frames).extend(other.shared_frames.into_iter().map(&mut place));
        for (at, argument, way) in other.ways {
            self.ways.insert((place(at), argument, way));
        }
        self.unlent.retain(|holder| !self.lent.contains(holder));
        self.join_frames();
    }

    /// A range is reported again each time that it has grown.
    fn join_frames(&mut self) {
        let mut joined: Vec<(Place, i32, i32)> = Vec::new();
        for &(at, low, high) in &self.lent_frames {
            match joined.last_mut() {
                Some(last) if last.0 == at && last.2 >= low => last.2 = last.2.max(high),
                _ => joined.push((at, low, high)),
            }
        }
        self.lent_frames = joined.into_iter().collect();
    }
}
