//! Decides what to protect. A plan is a pure function of a target, a profile and a log.

mod bindings;
mod calls;
mod gates;
mod globals;
mod heap;
mod hints;
pub mod keyed;
mod logged;
mod long_term;
mod masked;
mod own_memory;
pub mod program;
mod registers;
mod runs;
pub mod sandbox;
mod tree;
pub mod variables;
mod verdicts;
mod warnings;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use harden_elf::Vaddr;
use harden_runtime::mask::Generator;

pub use bindings::Binding;
pub use calls::{CallGate, Callee};
pub use gates::{Change, Gate, Gates};
pub use globals::Globals;
pub use heap::{Heap, Reason, Site};
pub use hints::Hints;
pub use long_term::{Fact, GateReason, InnerGate, LongTerm, Permit, Point, Reach};
pub use program::Program;
pub use runs::{Moment, Run};
pub use sandbox::Sandbox;
pub use tree::{Edge, Next};
pub use verdicts::{Answer, Verdict};
pub use warnings::{Warning, abridged, file_name};

use long_term::Points;
use variables::Variables;

use crate::profile::{Place, Workload};
use crate::violations::{Domain, Log};
use crate::{Profile, Target, shown};

/// What is done to one library of the domain.
pub struct MemberPlan {
    pub gates: Gates,
    pub bindings: Vec<Binding>,
    /// PLT slots that lead to another library of the domain, each with its function.
    pub shortcuts: Vec<(Vaddr, Place)>,
    pub verdicts: Vec<Verdict>,
    /// Wrappers of its own pool, each with the one that some of the `bindings` put in its place.
    pub unpooled: BTreeSet<(Vaddr, Vaddr)>,
    /// Its calls of `mmap` go to the runtime.
    pub maps_scratch: bool,
    /// The secret globals that move, to be masked.
    pub variables: Variables,
}

/// The gates of one file that serve only some callers, or some instructions.
pub struct LocalGates {
    pub calls: Vec<CallGate>,
    pub runs: Vec<Run>,
}

pub struct Plan {
    /// In the order of the target's members.
    pub members: Vec<MemberPlan>,
    /// For each member, and then for the input, which has none if it is one of them.
    pub local: Vec<LocalGates>,
    /// The calls among those that a log asked for, outside the libraries that hold the secrets.
    pub logged_calls: Vec<(Place, Domain)>,
    pub reach: Reach,
    pub heap: Heap,
    pub long_term: LongTerm,
    pub globals: Globals,
    pub program: Program,
    pub sandbox: Sandbox,
    pub keyed: Option<keyed::Keyed>,
    /// Where masks come from, if secrets are masked.
    pub mask: Option<Generator>,
    /// For each member and own file, if they are.
    pub hints: Vec<Hints>,
    pub warnings: Vec<Warning>,
}

impl Plan {
    /// Adds `--keyed-heap`, on which nothing else in a plan depends.
    pub fn key_heap(&mut self, target: &Target, scope: keyed::Scope) {
        let keyed = keyed::Keyed::plan(target, &self.program, scope);
        self.warnings.extend(keyed.warnings.iter().cloned());
        self.keyed = Some(keyed);
    }

    /// `None` if the heap is not keyed.
    pub fn keyed_scope(&self) -> Option<keyed::Scope> {
        self.keyed.as_ref().map(|keyed| keyed.scope)
    }

    /// Gives up what was inferred about the program's own code, with a warning that has the `cause`.
    pub fn drop_inferred(&mut self, target: &Target, cause: &anyhow::Error) {
        self.warnings.push(Program::not_inferred(target, cause));
        self.program = Program::default();
        let again = |scope| keyed::Keyed::plan(target, &self.program, scope);
        self.keyed = self.keyed_scope().map(again);
    }

    /// With `labels_objects`, the runtime can tell the site of each protected object.
    pub fn make(
        target: &Target,
        profile: &Profile,
        workload: Option<&Workload>,
        log: &Log,
        labels_objects: bool,
        mask: Option<Generator>,
    ) -> Result<Self> {
        let heap = heap::plan(target, profile, mask.is_some());
        let globals = globals::plan(target, profile, mask.is_some());
        check_models(target, profile, &heap)?;
        let mut log = log.clone();
        let mut program =
            match Program::plan(target, workload, &heap.edges, &mut log, mask.is_some()) {
                Err(cause) if workload.is_none() => Program {
                    warnings: vec![Program::not_inferred(target, &cause)],
                    ..Program::default()
                },
                result => result?,
            };
        let enclose = |index| MemberPlan::make(target, profile, &heap, &program, index);
        let mut members: Vec<_> = (0..target.members.len())
            .map(enclose)
            .collect::<Result<_>>()?;

        let points = Points::find(target, &members);
        let mut long_term = long_term::plan(target, profile, &points, &heap.edges);
        let logged = logged::plan(target, &log, &points, &mut long_term.gates);
        program
            .gates
            .retain(|gate| !logged.calls.contains_key(&gate.at));
        let mut local = Vec::new();
        for index in 0..=members.len() {
            let calls = calls::plan(target, &long_term, &logged, &points, index)?;
            local.push(LocalGates {
                calls,
                runs: Vec::new(),
            });
        }
        for (index, run) in logged.runs {
            local[index].runs.push(run);
        }
        let protected = |site| match long_term.sites.contains(&site) {
            _ if labels_objects || heap.fields.iter().any(|field| field.site == site) => None,
            true => Some(Answer::Either),
            false => Some(Answer::Connection),
        };
        for (index, member) in members.iter_mut().enumerate() {
            member.verdicts =
                verdicts::plan(target, &heap.edges, &protected, index, &member.bindings);
            member.leave_sites_to(&program, index);
            member.raise_entries(&long_term, index);
        }
        let sandbox = Sandbox::plan(target, workload, &program, &log)?;
        let mut plan = Self {
            members,
            local,
            logged_calls: logged
                .calls
                .iter()
                .map(|(&at, gate)| (at, gate.1))
                .collect(),
            reach: long_term::find_reach(target, profile, &points, &long_term.gates),
            long_term,
            warnings: [
                logged.warnings,
                program.warnings.clone(),
                sandbox.warnings.clone(),
            ]
            .concat(),
            sandbox,
            keyed: None,
            program,
            heap,
            globals,
            mask,
            hints: Vec::new(),
        };
        if mask.is_some() {
            plan.cool_gates();
            plan.hints = hints::find(target, profile, workload, &plan.program);
            masked::choose(target, profile, &mut plan);
        }
        let general = warnings::find(target, profile, &plan.globals, &plan.program);
        plan.warnings.splice(..0, general);
        Ok(plan)
    }

    /// A hot stub leads straight to the original, which under masking must not run inside a domain.
    fn cool_gates(&mut self) {
        let entries = self.members.iter_mut().flat_map(|own| &mut own.gates.gates);
        entries.for_each(|gate| gate.hot = false);
        let calls = self.local.iter_mut().flat_map(|own| &mut own.calls);
        calls.for_each(|gate| gate.hot = false);
    }
}

/// Each model's driver must have shown something to protect.
fn check_models(target: &Target, profile: &Profile, heap: &Heap) -> Result<()> {
    for (index, model) in target.models.iter().enumerate() {
        let members = target.members_of(index);
        let sites = heap.sites.iter().map(|site| &site.place);
        ensure!(
            (profile.accesses.keys().chain(sites)).any(|at| members.contains(&at.member())),
            "{}: nothing to protect: the {} driver moved no secret through it; check the model",
            shown(target.members[members.start].image.path()),
            harden_elf::printable(&model.name)
        );
    }
    Ok(())
}

impl MemberPlan {
    /// What does not depend on the long-term domain.
    fn make(
        target: &Target,
        profile: &Profile,
        heap: &Heap,
        program: &Program,
        index: usize,
    ) -> Result<Self> {
        let mut bindings = bindings::plan(target, index);
        let unpooled = own_memory::leave_pool(target, index, &heap.unpooled, &mut bindings);
        let mut sites = program.edges.iter().filter_map(|edge| edge.place);
        let maps_for_program = sites.any(|site| site.member() == index);
        Ok(Self {
            gates: gates::plan(target, profile, index)?,
            bindings,
            unpooled,
            maps_scratch: target.model_of(index).allocator.scratch_mappings.is_some()
                || maps_for_program,
            shortcuts: bindings::shortcuts(target, index),
            verdicts: Vec::new(),
            variables: Variables::default(),
        })
    }

    /// The program's tree is asked only about what a call has not named a heap for.
    fn leave_sites_to(&mut self, program: &Program, index: usize) {
        self.verdicts.retain(|verdict| {
            let site = Some(Place::new(index, verdict.call + 5));
            program.edges.iter().all(|edge| edge.place != site)
        });
    }

    /// Where an inner gate stands on an entry, the entry's own gate does its work.
    fn raise_entries(&mut self, long_term: &LongTerm, index: usize) {
        for gate in &mut self.gates.gates {
            let point = Point::Entry(Place::new(index, gate.entry));
            if long_term.gates.contains_key(&point) {
                gate.change = Change::Raise;
            }
        }
    }
}
