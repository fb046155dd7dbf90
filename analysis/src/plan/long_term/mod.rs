//! Plans the inner domain: where its gates stand, what its heap takes, and what may reach it unseen.

mod closing;
mod permits;
mod placement;
mod points;
mod reach;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

pub use permits::{Fact, Permit};
pub use points::{Point, Points, can_retarget, following_the_abi};
pub use reach::{Reach, find as find_reach};

use super::runs::DENSE;
use super::tree::{self, Edge};
use crate::profile::{Call, Needs, Place, Usage};
use crate::{Profile, Target};

/// Going through a gate and back takes about as long as this many memory instructions do, with the
/// work between them.
const CROSSING: u64 = 150;
/// A gate inside another's reach costs only a comparison, unless an unseen path leads to it.
const WORTH_BACKING_UP: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GateReason {
    /// The function handled long-term secrets on this path.
    HandlesSecrets,
    /// Its callees did, and gates on each of them would cost more.
    Hoisted,
    /// Other gates cover it on the traced paths. It always handled the secrets, so it will on others.
    Backup,
    /// No trace took this way to the function, and every way that one took has a gate.
    Unseen,
    /// The function needs no long-term secret, and takes long enough to close the domain for.
    NeedsNoSecret,
    /// A log of violations asked for it.
    Logged,
}

#[derive(Clone, Copy, Debug)]
pub struct InnerGate {
    pub function: Place,
    pub reason: GateReason,
}

impl InnerGate {
    pub fn opens(&self) -> bool {
        self.reason != GateReason::NeedsNoSecret
    }
}

pub struct LongTerm {
    pub gates: BTreeMap<Point, InnerGate>,
    /// The tree that picks the long-term heap's objects from among the protected ones.
    pub edges: Vec<Edge>,
    /// The allocating calls that the tree starts from.
    pub sites: BTreeSet<Place>,
    pub permits: Vec<Permit>,
}

/// `walked` is the connection heap's tree.
pub fn plan(target: &Target, profile: &Profile, points: &Points, walked: &[Edge]) -> LongTerm {
    let needs = &profile.needs;
    let (edges, sites) = heap_tree(target, profile);
    let mut gates = placement::choose(needs, points);
    add_backups(needs, points, &mut gates);
    closing::add(target, profile, points, walked, &mut gates);
    close_over_callers(profile, points, &mut gates);
    LongTerm {
        permits: permits::plan(target, profile),
        gates,
        edges,
        sites,
    }
}

fn heap_tree(target: &Target, profile: &Profile) -> (Vec<Edge>, BTreeSet<Place>) {
    let (mut rules, mut inverted, mut sites) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for (&place, site) in &profile.needs.sites {
        let walkable = site.rules.iter().filter(|r| tree::can_walk(target, r));
        // Where the stack cannot be walked, the objects stay within reach of all who need them.
        if site.inverted && walkable.clone().count() < site.rules.len() {
            continue;
        }
        if site.inverted && !site.rules.is_empty() {
            inverted.insert(place);
        }
        let before = rules.len();
        match site.inverted && site.rules.is_empty() {
            true => rules.extend([vec![Some(place)]]),
            false => rules.extend(walkable.cloned()),
        }
        sites.extend((rules.len() > before).then_some(place));
    }
    (tree::build(target, &rules, &inverted), sites)
}

/// A parser that was merely tried on a key is needy too, but neither dense nor a maker of secrets.
fn deserves_backup(usage: &Usage) -> bool {
    let needy = usage.needy();
    let others = [usage.spare, usage.plain, usage.protocol];
    let is_dense = usage.secret_accesses as f64 >= DENSE * needy.accesses as f64;
    others.iter().all(|cost| cost.calls == 0)
        && (is_dense || usage.allocates)
        && needy.accesses / needy.calls.max(1) >= WORTH_BACKING_UP * CROSSING
}

/// The calls that the traced paths make with the domain closed, on their way to a gate.
fn above_gates(
    needs: &Needs,
    points: &Points,
    gates: &BTreeMap<Point, InnerGate>,
) -> BTreeSet<Call> {
    let mut is_open: Vec<bool> = Vec::new();
    for step in &needs.steps {
        let has_gate = points
            .of(step.call)
            .is_some_and(|at| gates.contains_key(&at));
        is_open.push(has_gate || step.parent.is_some_and(|parent| is_open[parent]));
    }
    let closed = needs.steps.iter().zip(is_open).filter(|step| !step.1);
    closed.map(|(step, _)| step.call).collect()
}

fn add_backups(needs: &Needs, points: &Points, gates: &mut BTreeMap<Point, InnerGate>) {
    let above = above_gates(needs, points, gates);
    let mut deserved: BTreeMap<(Point, Place), bool> = BTreeMap::new();
    for (call, usage) in &needs.calls {
        if let Some(point) = points.of(*call) {
            *deserved.entry((point, call.1)).or_insert(true) &=
                deserves_backup(usage) && !above.contains(call);
        }
    }
    for ((point, function), _) in deserved.into_iter().filter(|way| way.1) {
        let reason = GateReason::Backup;
        gates.entry(point).or_insert(InnerGate { function, reason });
    }
}

/// Gives the unseen ways to a function a gate, if all the seen ones have one.
fn close_over_callers(profile: &Profile, points: &Points, gates: &mut BTreeMap<Point, InnerGate>) {
    let mut all_gated: BTreeMap<Place, bool> = BTreeMap::new();
    for &call in profile.needs.calls.keys() {
        let gate = points.of(call).and_then(|point| gates.get(&point));
        *all_gated.entry(call.1).or_insert(true) &= gate.is_some_and(InnerGate::opens);
    }
    for (point, function) in points.all() {
        if all_gated.get(&function) == Some(&true) {
            let reason = GateReason::Unseen;
            gates.entry(point).or_insert(InnerGate { function, reason });
        }
    }
}
