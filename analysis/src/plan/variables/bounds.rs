//! Decides which bytes belong together.
//!
//! Each constant address claims the bytes that are reached from it, and claims that overlap are one
//! variable. A claim whose end is not known runs on to the next *start*: an address that code treats
//! as the beginning of something, and that lies inside no known claim. Where a constant could
//! belong to either of two neighbours, it claims a byte of both.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use harden_elf::Vaddr;

use super::claims::{Claim, pair_ends};
use super::graph::Graph;
use super::layout::{Layout, MOST_BIAS, Proof, Span, THREAD};
use super::reach::{follow, hull};
use super::value::Node;

/// The ABI gives this to every array that is at least as large.
const ARRAY_ALIGNMENT: i64 = 16;
/// GCC gives thread-local arrays no more.
const THREAD_ALIGNMENT: i64 = 8;
/// What source code subtracts from an index: a little, or a character.
const SMALL_BIAS: i64 = 8;
const CHARACTERS: &[u8] = b" 07AWa";
const LARGEST_BIAS: i64 = 128;
/// Pointers to a buffer's start and end are stored at most this far apart.
const SAME_RECORD: u32 = 32;

pub struct Bounds<'a> {
    layout: &'a Layout<'a>,
    graph: &'a Graph,
    pub claims: Vec<Claim>,
    starts: BTreeSet<i64>,
    /// What some code accesses from its first byte, aligned or not.
    used: BTreeSet<i64>,
    /// Where a traced access began that only one constant can have led to.
    traced: BTreeSet<i64>,
}

/// The union of spans, sorted. Those that only abut stay apart.
pub fn unite(mut spans: Vec<Span>) -> Vec<Span> {
    spans.retain(|span| !span.is_empty());
    spans.sort_by_key(|span| span.start);
    spans.dedup_by(|next, last| {
        let overlaps = next.start < last.end;
        last.end = if overlaps {
            last.end.max(next.end)
        } else {
            last.end
        };
        overlaps
    });
    spans
}

/// A size or a mask is likelier to have such a value than an address is.
pub fn is_round(number: i64) -> bool {
    matches!(number as u16, 0 | u16::MAX) || number % 100_000 == 0
}

impl<'a> Bounds<'a> {
    /// Looks at the constants in and around these rooms.
    pub fn find(layout: &'a Layout<'a>, graph: &'a Graph, rooms: &[Span]) -> Self {
        let is_near =
            |at| (rooms.iter()).any(|room| (room.start - MOST_BIAS..=room.end).contains(&at));
        let origins = graph.origins.iter().filter(|(_, own)| is_near(own.target));
        let claims = origins.map(|(&place, &origin)| Claim::new(graph, place, origin));
        let mut bounds = Self {
            layout,
            graph,
            claims: claims.collect(),
            starts: BTreeSet::new(),
            used: BTreeSet::new(),
            traced: BTreeSet::new(),
        };
        pair_ends(layout, &mut bounds.claims);
        bounds.find_starts();
        bounds
    }

    fn find_starts(&mut self) {
        let layout = self.layout;
        let starts = self.claims.iter().filter(|claim| {
            let (target, reach) = (claim.origin.target, &claim.reach);
            let is_kept = reach.is_lost && claim.is_unused();
            let is_aligned =
                target % ARRAY_ALIGNMENT == 0 || target >= THREAD && target % THREAD_ALIGNMENT == 0;
            (reach.starts || is_kept)
                && (is_aligned || layout.starts_text(target))
                && (claim.origin.proof != Proof::Likely || !is_round(target))
        });
        self.starts = starts.map(|claim| claim.origin.target).collect();
        let used = self.claims.iter().filter(|claim| claim.reach.starts);
        self.used = used.map(|claim| claim.origin.target).collect();
        self.starts.extend(&layout.section_starts);
        let symbols = layout
            .symbols
            .iter()
            .flat_map(|(own, _)| [own.start, own.end]);
        self.starts.extend(symbols);
        self.starts.extend(
            layout
                .rooms()
                .iter()
                .flat_map(|room| [room.start, room.end]),
        );
        self.drop_starts_in(layout.symbols.iter().map(|own| own.0.clone()).collect());
    }

    fn drop_starts_in(&mut self, spans: Vec<Span>) {
        for span in unite(spans) {
            let inner: Vec<_> = self
                .starts
                .range(span.start + 1..span.end)
                .copied()
                .collect();
            inner.iter().for_each(|start| _ = self.starts.remove(start));
        }
    }

    pub fn starts_in(&self, bytes: &Span) -> impl Iterator<Item = i64> + use<'_> {
        self.starts
            .range(bytes.start..bytes.end.max(bytes.start))
            .copied()
    }

    fn start_from(&self, at: i64) -> i64 {
        self.starts.range(at..).next().copied().unwrap_or(at)
    }

    fn start_up_to(&self, at: i64) -> i64 {
        self.starts.range(..=at).next_back().copied().unwrap_or(at)
    }

    /// The last start that `constant[index]` may be meant for.
    fn unbiased(&self, claim: &Claim) -> Option<i64> {
        let (target, stride) = (claim.origin.target, claim.reach.stride.max(1));
        let own = self.start_up_to(target);
        let is_in_room = self.layout.room(target).is_some();
        if (own == target || self.used.contains(&target)) && is_in_room {
            return None;
        }
        let is_plain = is_in_room && target - own <= SMALL_BIAS * stride;
        let next = self.start_from(target + 1);
        let farthest = (LARGEST_BIAS * stride).min(MOST_BIAS.max(stride));
        self.starts_in(&(target + 1..target + farthest + 1))
            .filter(|&start| {
                let count = (start - target + stride - 1) / stride;
                let is_usual = count <= SMALL_BIAS || CHARACTERS.contains(&(count as u8));
                if start == next {
                    is_usual || !is_plain
                } else {
                    is_usual && (start - target) % stride == 0 && stride < ARRAY_ALIGNMENT
                }
            })
            .last()
    }

    /// Whether a constant that nothing is seen to access may be the end of what comes before it.
    fn may_be_end(&self, claim: &Claim) -> bool {
        let target = claim.origin.target;
        let before = self.start_up_to(target - 1)..target;
        let symbols = &self.layout;
        if symbols.symbol_at(target).is_some() && symbols.symbol_at(target - 1).is_none() {
            return false;
        }
        let is_beside = |other: &Claim| match claim.origin.field {
            Some(_) => other.origin.function == claim.origin.function,
            None => other.place.abs_diff(claim.place) <= SAME_RECORD,
        };
        let is_begin = |other: &&Claim| {
            before.contains(&other.origin.target)
                && other.origin.direct.is_none()
                && other.reach.is_stored == claim.reach.is_stored
        };
        let is_compared = claim.reach.comparisons.iter().any(|own| own.at.1.is_none());
        is_compared
            || claim.reach.is_in_difference
            || symbols.symbol_at(target).is_none() && symbols.symbol_at(target - 1).is_some()
            || symbols.room(target).is_none()
            || claim.reach.is_stored
                && !self.traced.contains(&target)
                && self.claims.iter().filter(is_begin).any(is_beside)
    }

    fn settle(&self, claim: &Claim, touches: &BTreeMap<Vaddr, Vec<Span>>) -> Span {
        let (target, mut bytes) = (claim.origin.target, claim.bytes.clone());
        let is_pinned = self.layout.pinned.contains(&target);
        if is_pinned && claim.reach.indexed.is_some() && claim.paired.is_none() {
            return 0..0;
        }
        if claim.is_unused() && self.may_be_end(claim) {
            bytes.start = target - 1;
        }
        // With a symbol, one byte says all. The rest are guesses that could only join neighbours.
        let anchor = target.clamp(bytes.start, bytes.end - 1);
        if self.layout.symbol_at(anchor).is_some() && claim.origin.direct.is_none() {
            let start = if bytes.start < anchor {
                anchor - 1
            } else {
                anchor
            };
            bytes = hull(claim.paired.clone(), start..anchor + 1);
        }
        if !claim.is_settled && claim.reach.indexed.is_some() {
            let own = claim.reach.sites.iter().filter(|site| site.1);
            let seen = own.filter_map(|site| touches.get(&site.0)).flatten();
            let seen = seen
                .filter(|seen| seen.end > target)
                .map(|seen| seen.start.max(target));
            let meant = match seen.min().filter(|seen| seen - target <= MOST_BIAS) {
                Some(seen) if !self.starts.contains(&target) => Some(seen),
                _ => self.unbiased(claim),
            };
            if meant.is_none() && self.layout.room(target).is_none() {
                bytes.start = target - 1;
            }
            bytes = hull(meant.map(|meant| meant..meant + 1), bytes);
        }
        // Nothing reaches out of a room, so what seems to is cut off.
        let room = (self.layout.room(anchor)).or(self.layout.room(bytes.end - 1));
        let room = room.or(self
            .layout
            .room(bytes.start)
            .filter(|_| !claim.is_settled || claim.paired.is_some()));
        room.map_or(0..0, |room| {
            bytes.start.max(room.start)..bytes.end.min(room.end)
        })
    }

    /// A pointer in a field may be used as any pointer from such a field is.
    fn follow_fields(&mut self) {
        let mut offsets = HashMap::new();
        for index in 0..self.claims.len() {
            let claim = &self.claims[index];
            let (target, mut end) = (claim.origin.target, claim.bytes.end);
            let room = self.layout.room(target).filter(|_| !claim.bytes.is_empty());
            let Some(room) = room.filter(|_| self.layout.symbol_at(target).is_none()) else {
                continue;
            };
            for &(field, distance) in &claim.reach.fields {
                let used = offsets
                    .entry(field)
                    .or_insert_with(|| follow(self.graph, Node::Field(field)).offsets);
                let members = self.starts_in(&(claim.bytes.end..room.end));
                let members = members.take_while(|at| used.contains(&(at - target - distance)));
                end = end.max(members.last().map_or(end, |last| last + 1));
            }
            self.claims[index].bytes.end = end;
        }
    }

    /// The variables, sorted. `seen` are bytes that a trace shows to belong together.
    pub fn variables(
        &mut self,
        touches: &BTreeMap<Vaddr, Vec<Span>>,
        seen: Vec<Span>,
    ) -> Vec<Span> {
        let is_sole = |&at: &i64| {
            let claims = self.claims.iter().filter(|claim| claim.origin.target == at);
            at % ARRAY_ALIGNMENT == 0 && claims.count() == 1
        };
        let firsts: BTreeSet<i64> = touches.values().flatten().map(|span| span.start).collect();
        self.traced = firsts.into_iter().filter(is_sole).collect();
        self.starts.extend(&self.traced);
        let settled: Vec<_> = self
            .claims
            .iter()
            .map(|own| self.settle(own, touches))
            .collect();
        for (claim, bytes) in self.claims.iter_mut().zip(settled) {
            claim.bytes = bytes;
        }
        self.follow_fields();
        let mut spans = seen;
        spans.extend(self.layout.symbols.iter().map(|own| own.0.clone()));
        spans.extend(self.claims.iter().map(|claim| claim.bytes.clone()));
        self.drop_starts_in(spans.clone());
        for claim in self.claims.iter().filter(|claim| !claim.bytes.is_empty()) {
            let Span { mut start, mut end } = claim.bytes;
            if claim.is_open() && (end > claim.origin.target || claim.reach.rises) {
                end = self.start_from(end);
            }
            // A pointer to a member may be turned into one to its record.
            if claim.reach.falls || claim.reach.is_lost || claim.is_unused() {
                start = self.start_up_to(start);
            }
            spans.push(start..end);
        }
        unite(spans)
    }
}
