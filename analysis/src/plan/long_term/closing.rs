//! Closes the long-term domain again for calls that need no secret, where that is affordable.

use std::collections::{BTreeMap, HashMap, HashSet};

use harden_cfg::{BranchKind, StackArguments};

use super::{CROSSING, GateReason, InnerGate, Point, Points, reach};
use crate::plan::Edge;
use crate::profile::{Call, Cost, LONG_CALL, Place};
use crate::{Profile, Target};

/// A shorter call is worth its crossing too, if its caller lasts this many of them.
const LONG_CALLER: u64 = 200;

fn is_affordable(aside: Cost, callers_accesses: u64) -> bool {
    let crossings = |accesses: u64| accesses / aside.calls.max(1) / CROSSING;
    aside.accesses / aside.calls.max(1) >= LONG_CALL
        || (crossings(aside.accesses) >= 1 && crossings(callers_accesses) >= LONG_CALLER)
}

/// With the caller's stack closed, neither arguments nor return addresses can be read from it.
fn can_close(
    target: &Target,
    points: &Points,
    call: Call,
    walked: &HashSet<Place>,
) -> Option<Point> {
    let point = points.of(call)?;
    let (member, branch) = points.branch(point)?;
    let owner = &target.members[call.1.member()];
    let arguments = owner.cfg.stack_arguments(&owner.image, call.1.address());
    let returns_to = Place::new(member, branch.at + branch.len.into());
    (branch.kind == BranchKind::Call
        && !walked.contains(&returns_to)
        && arguments == StackArguments::Bytes(0))
    .then_some(point)
}

/// `walked` is the connection heap's tree.
pub fn add(
    target: &Target,
    profile: &Profile,
    points: &Points,
    walked: &[Edge],
    gates: &mut BTreeMap<Point, InnerGate>,
) {
    let open = reach::find(target, profile, points, gates).traced;
    let walked: HashSet<Place> = walked.iter().filter_map(|edge| edge.place).collect();
    let mut needy_work: HashMap<Place, Cost> = HashMap::new();
    for (call, usage) in &profile.needs.calls {
        *needy_work.entry(call.1).or_default() += usage.needy();
    }
    for (&call, usage) in &profile.needs.calls {
        let caller = call.0.and_then(|at| target.function_of(at));
        let work = caller
            .filter(|at| open.contains(at))
            .and_then(|at| needy_work.get(&at));
        if !usage.tied
            && usage.needy().calls == 0
            && work.is_some_and(|work| is_affordable(usage.aside, work.accesses))
            && let Some(point) = can_close(target, points, call, &walked)
        {
            let (function, reason) = (call.1, GateReason::NeedsNoSecret);
            gates.entry(point).or_insert(InnerGate { function, reason });
        }
    }
}
