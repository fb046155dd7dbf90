//! What the runtime must know of own code to tell a new path to a secret from a bug.

use std::collections::HashSet;
use std::ops::Range;

use harden_elf::Vaddr;

use super::code::{Callee, Code};
use super::pointers::{Flow, Pointers, each_bit};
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
}

#[derive(Debug)]
pub struct OwnPermit {
    pub fact: OwnFact,
    pub file: usize,
    pub code: Range<Vaddr>,
}

/// Only the listed code is ever asked about, so a range may run over whatever lies between.
fn join(fact: OwnFact, mut code: Vec<(Place, Vaddr, bool)>, permits: &mut Vec<OwnPermit>) {
    code.sort_unstable();
    code.dedup_by(|later, earlier| {
        let is_same = later.0 == earlier.0;
        earlier.2 |= is_same && later.2;
        is_same
    });
    let runs = code.chunk_by(|one, next| one.2 == next.2 && one.0.member() == next.0.member());
    permits.extend(runs.filter(|run| run[0].2).map(|run| OwnPermit {
        fact,
        file: run[0].0.member(),
        code: run[0].0.address()..run[run.len() - 1].1,
    }));
}

pub fn plan(code: &Code, trace: &Trace, pointers: &Pointers, secrets: &Secrets) -> Vec<OwnPermit> {
    let accessors: HashSet<Place> = secrets.touches.iter().map(|touch| touch[0]).collect();
    let mut lists: [Vec<(Place, Vaddr, bool)>; 4] = Default::default();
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
            // What loaded a pointer to protected memory in the trace may do so for any caller.
            let is_new = !trace.ran(at) || (loads && accessors.contains(&at));
            for (list, holds) in lists.iter_mut().zip([is_new, loads, is_given, is_brief]) {
                list.push((at, end, holds));
            }
        }
    }
    let mut permits = Vec::new();
    let facts = [
        OwnFact::Unseen,
        OwnFact::Loads,
        OwnFact::Passes,
        OwnFact::Brief,
    ];
    for (fact, list) in facts.into_iter().zip(lists) {
        join(fact, list, &mut permits);
    }
    permits
}
