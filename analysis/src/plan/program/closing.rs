//! Closes the domain again for the calls of open functions that need no secret.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use harden_cfg::StackArguments;

use super::code::libc::{self, Work};
use super::code::{Call, Callee, Code};
use super::opening::{Opening, is_hot};
use super::pointers::{Pointers, each_bit};
use super::pools::GATHERING;
use super::secrets::Secrets;
use super::stores::{self, Store};
use super::trace::Trace;
use crate::profile::Place;

pub struct Closing {
    /// Each with the arguments that leave the domain open if they point into it.
    pub calls: BTreeMap<Place, u8>,
    /// Every function that may run with the domain open, other than below an indirect call.
    pub inside: BTreeSet<Place>,
}

/// The arguments of a call whose origin is not known.
pub fn unknown_arguments(pointers: &Pointers, owner: Place, call: &Call) -> u8 {
    let is_unknown = |&index: &usize| {
        let flow = pointers.flow(owner, call.arguments[index]);
        !flow.is_own_secret() && (flow.loaded || flow.arguments != 0)
    };
    let unknown = each_bit(pointers.used_by(call)).filter(is_unknown);
    unknown.fold(0, |mask, index| mask | 1 << index)
}

/// How much of the stack a call may pass.
pub fn stack_bytes(code: &Code, call: &Call) -> u32 {
    let read = match &call.callee {
        Callee::Own(entry) => {
            let file = code.file(*entry);
            file.cfg.stack_arguments(&file.image, entry.address())
        }
        _ => StackArguments::Unbounded,
    };
    let may_pass = call.stacked.is_some() || call.branch.kind != harden_cfg::BranchKind::Call;
    match (read, &call.callee) {
        (StackArguments::Bytes(bytes @ 1..), _) => bytes,
        (_, Callee::Foreign(_, known, true)) if known.pointers < 0x20 => 0,
        (StackArguments::Bytes(0), _) if call.stacked.is_none() => 0,
        _ if may_pass => harden_runtime::MANY_ARGUMENT_BYTES,
        _ => 0,
    }
}

struct Planner<'a> {
    code: &'a Code,
    trace: &'a Trace<'a>,
    pointers: &'a Pointers<'a>,
    /// Calls that must stay open: the trace saw them use a frame above, or a rule walks past them.
    tied: HashSet<Place>,
    store: &'a Store,
}

pub fn plan(
    code: &Code,
    trace: &Trace,
    pointers: &Pointers,
    secrets: &Secrets,
    opening: &Opening,
) -> Closing {
    // Whatever touches a secret frame has a gate of its own.
    let reaches = trace.workload.reaches.iter().filter(|(_, frame)| {
        let owner = frame.and_then(|at| code.owner(trace.place(at)?));
        owner.is_none_or(|owner| !secrets.frames.contains(&owner))
    });
    let walked = secrets
        .rules
        .iter()
        .flatten()
        .filter_map(|&at| code.call_before(at));
    let planner = Planner {
        code,
        trace,
        pointers,
        store: &secrets.store,
        tied: reaches
            .filter_map(|(at, _)| trace.place(*at))
            .chain(walked)
            .collect(),
    };
    let mut closing = Closing {
        calls: BTreeMap::new(),
        inside: BTreeSet::new(),
    };
    let mut waiting: Vec<Place> = opening.open_functions().collect();
    while let Some(entry) = waiting.pop() {
        if !closing.inside.insert(entry) {
            continue;
        }
        for (at, call) in code.sites(entry) {
            if !opening.needy.contains_key(&at) && planner.can_close(entry, at, call) {
                closing
                    .calls
                    .insert(at, unknown_arguments(pointers, entry, call));
            } else if let Callee::Own(callee) = call.callee {
                waiting.push(callee);
            } else {
                waiting.extend(trace.targets.get(&at).into_iter().flatten());
            }
        }
    }
    closing
}

impl Planner<'_> {
    /// Its arguments may be secrets themselves, or it would cost more to close than to run.
    fn is_part_of_the_work(&self, owner: Place, at: Place, call: &Call) -> bool {
        let (code, trace) = (self.code, self.trace);
        if let Callee::Own(callee) = &call.callee
            && trace.workers.contains(callee)
            && code.is_pure(call)
        {
            return true;
        }
        let is_unknown = trace.workers.contains(&owner) && !trace.ran(at);
        is_hot(trace.costs.get(&at))
            || (code.is_pure(call)
                && (is_unknown || code.is_pure_function(owner) || code.is_in_pure_loop(at)))
    }

    /// Any of a store's own functions may meet its blocks, and so may the kernel behind a vector.
    fn serves_the_store(&self, owner: Place, at: Place, call: &Call) -> bool {
        self.store.code.contains(&owner)
            && (stores::local_callee(self.code, at).is_some()
                || self.code.work(call) == Some(Work::Pure)
                || (call.callee.name()).is_some_and(|name| libc::is_named(name, GATHERING)))
    }

    fn can_close(&self, owner: Place, at: Place, call: &Call) -> bool {
        let lends_frame = each_bit(self.pointers.used_by(call)).any(|index| {
            let flow = self.pointers.flow(owner, call.arguments[index]);
            flow.in_frame && !flow.secret_frame
        });
        let has_nothing_to_read =
            call.callee.work() == Some(Work::Pure) && self.pointers.used_by(call) == 0;
        !lends_frame
            && !has_nothing_to_read
            && call.callee.work() != Some(Work::Slight)
            && !self.tied.contains(&at)
            && self.code.can_gate(at, call)
            && stack_bytes(self.code, call) == 0
            && !self.serves_the_store(owner, at, call)
            && !self.is_part_of_the_work(owner, at, call)
    }
}
