//! The bytes that one constant address is known to reach.

use std::collections::HashMap;

use super::graph::{Graph, Origin};
use super::layout::{Layout, Proof, Span};
use super::reach::{Comparison, Reach, follow, hull};
use super::value::Node;

pub struct Claim {
    /// The origin's.
    pub place: u32,
    pub origin: Origin,
    pub reach: Reach,
    pub bytes: Span,
    /// Whether its use shows which variable it belongs to.
    pub is_settled: bool,
    /// The bytes between it and what it is compared with.
    pub paired: Option<Span>,
}

impl Claim {
    pub fn new(graph: &Graph, place: u32, origin: Origin) -> Self {
        let reach = follow(graph, Node::Taken(place));
        let mut known = origin.direct.map(|size| 0..size).or(reach.known.clone());
        let is_settled = known.is_some() || origin.proof == Proof::Symbol;
        if let Some(indexed) = &reach.indexed {
            known = Some(hull(known, indexed.start.max(0)..indexed.end.max(1)));
        }
        // A loop that runs up to a constant distance.
        for position in reach.comparisons.iter().map(|own| own.position) {
            if reach.rises && !position.rises && !position.falls && position.offset > 0 {
                known = Some(hull(known, position.offset - 1..position.offset));
            }
        }
        let mut bytes = known.unwrap_or(0..1);
        // An index is pointless with a single element.
        if reach.rises {
            bytes.end = bytes.end.max(bytes.start + reach.stride + 1);
        }
        if origin.proof == Proof::Symbol {
            bytes = 0..1;
        }
        Self {
            place,
            origin,
            bytes: origin.target + bytes.start..origin.target + bytes.end,
            is_settled,
            paired: None,
            reach,
        }
    }

    pub fn is_open(&self) -> bool {
        let reach = &self.reach;
        reach.rises || reach.is_lost || reach.may_be_handed || reach.is_in_difference
    }

    pub fn is_unused(&self) -> bool {
        !self.is_settled && self.reach.indexed.is_none()
    }

    fn widen(&mut self, bytes: Span) {
        self.bytes = hull(Some(self.bytes.clone()), bytes);
    }
}

/// A constant that is only compared belongs to what it is compared with.
pub fn pair_ends(layout: &Layout, claims: &mut [Claim]) {
    let mut sides: HashMap<_, Vec<_>> = HashMap::new();
    for claim in claims.iter() {
        for own in &claim.reach.comparisons {
            let side = sides.entry((own.at, own.side)).or_default();
            side.push((claim.origin.target, claim.place, own.position));
        }
    }
    for claim in claims {
        let target = claim.origin.target;
        let (mut paired, mut ends_loop) = (None, false);
        let is_fixed = |own: &&Comparison| !own.position.rises && !own.position.falls;
        for own in claim.reach.comparisons.iter().filter(is_fixed) {
            // What is used as a start meets many pointers in lists and in callees.
            if claim.reach.starts && (own.position.has_travelled || own.at.1.is_some()) {
                continue;
            }
            let others = sides.get(&(own.at, !own.side)).into_iter().flatten();
            let others = others.filter(|other| other.1 != claim.place);
            let is_identity = others.clone().any(|other| other.0 == target);
            let below = others.clone().filter(|other| other.0 < target);
            let below = below.filter(|other| other.2.rises || !is_identity && claim.is_unused());
            ends_loop |= below.clone().any(|other| other.2.rises);
            let above = others.filter(|other| other.0 > target && other.2.falls);
            let found = [
                below.map(|other| other.0).max().map(|start| start..target),
                (above.min_by_key(|other| other.0))
                    .map(|other| (target + other.2.stride).min(other.0 - 1)..other.0),
                is_identity.then_some(target..target + 1),
            ];
            for bytes in found.into_iter().flatten() {
                if layout
                    .room(bytes.start)
                    .is_some_and(|room| bytes.end <= room.end)
                {
                    paired = Some(hull(paired, bytes));
                }
            }
        }
        if let Some(bytes) = paired {
            claim.reach.is_in_difference &= !ends_loop;
            if claim.is_unused() && !claim.reach.is_in_difference {
                claim.bytes = bytes.clone();
                claim.reach.may_be_handed = false;
            }
            claim.widen(bytes.clone());
            (claim.is_settled, claim.paired) = (true, Some(bytes));
        }
    }
}
