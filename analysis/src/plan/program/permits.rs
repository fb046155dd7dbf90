//! What the runtime must know of own code to tell a new path to a secret from a bug.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use harden_elf::Vaddr;

use super::code::{Callee, Code};
use super::pointers::{Flow, Pointers, each_bit};
use super::pools::Pools;
use super::secrets::Secrets;
use super::trace::Trace;
use crate::profile::Place;

/// In the order of the runtime's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OwnFact {
    Unseen,
    /// Its pointer was loaded from memory, where the planner does not follow it.
    Loads,
    /// Its pointer is an argument, so the caller decides.
    Passes,
    /// It calls no own code, so an admission may last until it returns.
    Brief,
    /// It may meet any piece of a pool that has keyed ones.
    UsesPool,
    /// It ends a rule that keys a pool's memory.
    FeedsPool,
}

#[derive(Debug)]
pub struct OwnPermit {
    pub fact: OwnFact,
    pub file: usize,
    pub code: Range<Vaddr>,
}

/// Only the listed code is ever asked about, so a range may run over whatever lies between.
fn join(fact: OwnFact, code: &[(Place, Vaddr, bool)], permits: &mut Vec<OwnPermit>) {
    let runs = code.chunk_by(|one, next| one.2 == next.2 && one.0.member() == next.0.member());
    permits.extend(runs.filter(|run| run[0].2).map(|run| OwnPermit {
        fact,
        file: run[0].0.member(),
        code: run[0].0.address()..run[run.len() - 1].1,
    }));
}

/// An access or a call.
#[derive(Default)]
struct Use {
    end: Vaddr,
    loads: bool,
    passes: bool,
    is_brief: bool,
}

fn uses(code: &Code, pointers: &Pointers) -> BTreeMap<Place, Use> {
    let mut uses: BTreeMap<Place, Use> = BTreeMap::new();
    for (&entry, routine) in &code.routines {
        let is_brief = routine
            .calls
            .iter()
            .all(|call| code.is_pure(call) && !matches!(call.callee, Callee::Own(_)));
        let accesses = routine.notes.accesses.iter();
        let accesses = accesses.map(|&(at, value)| (at, at + 1, pointers.flow(entry, value)));
        let calls = routine.calls.iter().map(|call| {
            let values = each_bit(pointers.used_by(call)).map(|index| call.arguments[index]);
            let mut flow = Flow::default();
            values
                .chain(call.stacked)
                .for_each(|value| flow |= pointers.flow(entry, value));
            // What a tail call reaches is seen from here, and foreign code keeps pointers of its own.
            flow.loaded |= !matches!(call.callee, Callee::Own(_) | Callee::Foreign(_, _, true));
            (
                call.branch.at,
                call.branch.at + call.branch.len.into(),
                flow,
            )
        });
        for (start, end, flow) in accesses.chain(calls) {
            let at = Place::new(entry.member(), start);
            let is_given = flow.arguments != 0;
            let loads = flow.loaded
                || flow.is_own_secret()
                || (is_given && code.address_taken.contains(&entry));
            let known = uses.entry(at).or_default();
            known.end = known.end.max(end);
            known.loads |= loads;
            known.passes |= is_given;
            known.is_brief |= is_brief;
        }
    }
    uses
}

/// A pointer that reached a pool in the trace counts as loaded, however it was made.
fn trust_pool_pointers(uses: &mut BTreeMap<Place, Use>, pools: &Pools) {
    for touch in &pools.touches {
        let decides = |at: &&Place| uses.get(at).is_some_and(|one| one.loads || !one.passes);
        if let Some(one) = touch.iter().find(decides).and_then(|at| uses.get_mut(at)) {
            one.loads = true;
        }
    }
}

pub fn plan(code: &Code, trace: &Trace, pointers: &Pointers, secrets: &Secrets) -> Vec<OwnPermit> {
    let accessors: HashSet<Place> = secrets.touches.iter().map(|touch| touch[0]).collect();
    let pools = &secrets.shared_pools;
    let mut uses = uses(code, pointers);
    trust_pool_pointers(&mut uses, pools);
    // The entry point is no function, and its call must not pass for as new as its neighbours.
    for (file, number) in code.files.iter().zip(code.first..) {
        let start = file.cfg.function_at(file.image.entry());
        for block in start.iter().flat_map(|start| &start.blocks) {
            let known = uses.entry(Place::new(number, block.last())).or_default();
            known.end = known.end.max(block.last() + 1);
        }
    }
    let mut permits = Vec::new();
    let mut add = |fact, holds: &dyn Fn(&Place, &Use) -> bool| {
        let all = Vec::from_iter(uses.iter().map(|(at, one)| (*at, one.end, holds(at, one))));
        join(fact, &all, &mut permits);
    };
    // What loaded a pointer to protected memory in the trace may do so for any caller.
    add(OwnFact::Unseen, &|at, one| {
        !trace.ran(*at) || (one.loads && accessors.contains(at))
    });
    add(OwnFact::Loads, &|_, one| one.loads);
    add(OwnFact::Passes, &|_, one| one.passes);
    add(OwnFact::Brief, &|_, one| one.is_brief);
    add(OwnFact::UsesPool, &|at, _| {
        !pools.rule_ends.is_empty() && !pools.strangers.contains(at)
    });
    permits.extend(pools.rule_ends.iter().map(|end| OwnPermit {
        fact: OwnFact::FeedsPool,
        file: end.member(),
        code: end.call().address()..end.address(),
    }));
    permits
}
