//! Gathers the branches that go through a gate of their own, so that equal ones share a stub.

use std::collections::BTreeMap;

use anyhow::Result;
use harden_cfg::{Branch, Target as Aim};
use harden_elf::Vaddr;

use super::gates::{self, Change};
use super::logged::Logged;
use super::long_term::{GateReason, LongTerm, Points};
use crate::Target;
use crate::profile::Place;
use crate::violations::Domain;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Callee {
    Function(Place),
    /// Whatever the loader puts in this slot of the calling file.
    Import(Vaddr),
}

pub struct CallGate {
    pub callee: Callee,
    pub change: Change,
    /// The trace took one of its branches, so calls that need no gate should pass it quickly.
    pub hot: bool,
    pub many_arguments: bool,
    pub wide_result: bool,
    pub branches: Vec<Branch>,
}

/// For one file, counted as in [`Target::code`].
pub fn plan(
    target: &Target,
    long_term: &LongTerm,
    logged: &Logged,
    points: &Points,
    index: usize,
) -> Result<Vec<CallGate>> {
    let traced = long_term.gates.iter().filter_map(|(&point, gate)| {
        let (_, branch) = points.branch(point).filter(|found| found.0 == index)?;
        let change = if gate.opens() {
            Change::Raise
        } else {
            Change::Lower
        };
        let seen = gate.reason != GateReason::Unseen;
        Some((branch, Callee::Function(gate.function), change, seen))
    });
    let own = logged.calls.iter().filter(|(at, _)| at.member() == index);
    let asked = own.filter_map(|(_, &(branch, domain))| {
        let callee = match (target.code(index)?.1.slot_of(branch.target), branch.target) {
            (Some(slot), _) => Callee::Import(slot),
            (None, Aim::Direct(entry)) => Callee::Function(Place::new(index, entry)),
            (None, _) => return None,
        };
        let change = if domain == Domain::LongTerm {
            Change::Raise
        } else {
            Change::Keep
        };
        Some((branch, callee, change, false))
    });

    let mut shared: BTreeMap<(Callee, Change), CallGate> = BTreeMap::new();
    for (branch, callee, change, seen) in traced.chain(asked) {
        let gate = shared.entry((callee, change)).or_insert(CallGate {
            callee,
            change,
            hot: seen,
            many_arguments: true,
            wide_result: true,
            branches: Vec::new(),
        });
        gate.hot |= seen;
        gate.branches.push(branch);
    }
    for gate in shared.values_mut() {
        if let Callee::Function(function) = gate.callee
            && let Some(owner) = target.members.get(function.member())
        {
            gate.many_arguments =
                gates::has_many_arguments(&owner.image, &owner.cfg, function.address())?;
            gate.wide_result = !target.model_of(function.member()).results_fit_rax;
        }
    }
    Ok(shared.into_values().collect())
}
