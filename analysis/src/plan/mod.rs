//! Decides what to protect. A plan is a pure function of a target and a profile.

mod bindings;
mod gates;
mod globals;
mod heap;
mod tree;
mod verdicts;
mod warnings;

use anyhow::{Result, ensure};
use harden_elf::Vaddr;

pub use bindings::Binding;
pub use gates::{Gate, Gates};
pub use globals::Globals;
pub use heap::{Heap, Reason, Site};
pub use tree::{Edge, Next};
pub use verdicts::Verdict;
pub use warnings::Warning;

use crate::profile::Place;
use crate::{Profile, Target, shown};

/// What is done to one library of the domain.
pub struct MemberPlan {
    pub gates: Gates,
    pub bindings: Vec<Binding>,
    /// PLT slots that lead to another library of the domain, each with its function.
    pub shortcuts: Vec<(Vaddr, Place)>,
    pub verdicts: Vec<Verdict>,
}

pub struct Plan {
    /// In the order of the target's members.
    pub members: Vec<MemberPlan>,
    pub heap: Heap,
    pub globals: Globals,
    pub warnings: Vec<Warning>,
}

impl Plan {
    pub fn make(target: &Target, profile: &Profile) -> Result<Self> {
        let heap = heap::plan(target, profile);
        let plan_member = |index| {
            let bindings = bindings::plan(target, index);
            Ok(MemberPlan {
                gates: gates::plan(target, profile, index)?,
                verdicts: verdicts::plan(target, &heap.edges, index, &bindings),
                bindings,
                shortcuts: bindings::shortcuts(target, index),
            })
        };
        let globals = globals::plan(target, profile);
        ensure!(
            !profile.accesses.is_empty() || !heap.sites.is_empty(),
            "{}: nothing to protect: the {} driver moved no secret through it; check the model",
            shown(target.members[0].image.path()),
            harden_elf::printable(&target.model.name)
        );
        Ok(Self {
            members: (0..target.members.len())
                .map(plan_member)
                .collect::<Result<_>>()?,
            warnings: warnings::find(target, profile, &globals),
            heap,
            globals,
        })
    }
}
