//! Which functions can run with the long-term domain open.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{InnerGate, Point, Points};
use crate::profile::Place;
use crate::sets::closure;
use crate::{Profile, Target};

/// Both ignore the path by which a function was reached, and so err on the high side.
#[derive(Default)]
pub struct Reach {
    /// From the gates, along the calls that a trace saw.
    pub traced: BTreeSet<Place>,
    /// Also along every direct call in the code.
    pub reachable: BTreeSet<Place>,
}

type Graph = HashMap<Place, Vec<Place>>;

fn from_gates(gates: &BTreeMap<Point, InnerGate>, callees: &Graph) -> BTreeSet<Place> {
    let opening = gates.values().filter(|gate| gate.opens());
    let next = |function| callees.get(&function).into_iter().flatten().copied();
    closure(opening.map(|gate| gate.function), next)
}

pub fn find(
    target: &Target,
    profile: &Profile,
    points: &Points,
    gates: &BTreeMap<Point, InnerGate>,
) -> Reach {
    let closes = |at: Place| {
        gates
            .get(&Point::Branch(at))
            .is_some_and(|gate| !gate.opens())
    };
    let mut callees = Graph::new();
    for (call, usage) in &profile.needs.calls {
        let was_open = usage.covered.calls + usage.spare.calls + usage.leading.calls > 0;
        let is_direct = matches!(points.of(*call), Some(Point::Branch(_)));
        let from = call.0.filter(|&at| !closes(at) && (was_open || is_direct));
        if let Some(caller) = from.and_then(|at| target.function_of(at)) {
            callees.entry(caller).or_default().push(call.1);
        }
    }
    let traced = from_gates(gates, &callees);
    for (index, member) in target.members.iter().enumerate() {
        let here = |address| Place::new(index, address);
        for branch in member.cfg.branches().iter().filter(|b| !closes(here(b.at))) {
            let callee = member.cfg.resolve(branch.target).map(here);
            let [caller, callee] =
                [Some(here(branch.at)), callee].map(|at| target.function_of(at?));
            if let Some((caller, callee)) = caller.zip(callee) {
                callees.entry(caller).or_default().push(callee);
            }
        }
    }
    Reach {
        traced,
        reachable: from_gates(gates, &callees),
    }
}
