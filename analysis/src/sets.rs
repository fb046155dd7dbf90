//! Questions about sets of addresses and places that several passes ask.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::profile::Place;

pub fn overlap<T: Ord>(a: &Range<T>, b: &Range<T>) -> bool {
    a.start < b.end && b.start < a.end
}

/// All that `next` leads to from `start`, in any number of steps, and `start` itself.
pub fn closure<Next: IntoIterator<Item = Place>>(
    start: impl IntoIterator<Item = Place>,
    next: impl Fn(Place) -> Next,
) -> BTreeSet<Place> {
    let mut found = BTreeSet::from_iter(start);
    let mut waiting = Vec::from_iter(found.iter().copied());
    while let Some(place) = waiting.pop() {
        waiting.extend(next(place).into_iter().filter(|&to| found.insert(to)));
    }
    found
}
