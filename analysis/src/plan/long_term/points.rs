//! The places where a gate between the domains can stand.

use std::collections::{HashMap, HashSet};

use harden_cfg::{Branch, BranchKind, Cfg, Target as Callee};
use harden_elf::Vaddr;

use crate::Target;
use crate::plan::MemberPlan;
use crate::profile::{Call, Place};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Point {
    /// One call or jump. The function's other callers are not affected.
    Branch(Place),
    /// A function's stub, which the program's calls and all indirect ones pass.
    Entry(Place),
}

pub struct Points {
    branches: HashMap<Place, (Branch, Place)>,
    indirect: HashSet<Place>,
    entries: HashSet<Place>,
}

/// Whether a branch ends in a 32-bit distance, or can be made to.
pub fn can_retarget(branch: &Branch) -> bool {
    match branch.target {
        Callee::Direct(_) => branch.len >= 5,
        Callee::Slot(_) => branch.len == 6 && branch.kind != BranchKind::Conditional,
        Callee::Unknown => false,
    }
}

/// The functions whose callers must expect them to change every register that the ABI lets them.
///
/// A compiler may keep values in those across a call to a function that it can see through, and
/// assembly follows any convention; a gate would break both. Neither holds for a function that can
/// reach code which is bound later.
pub fn following_the_abi(cfg: &Cfg) -> HashSet<Vaddr> {
    let is_late = |branch: &Branch| match branch.target {
        Callee::Direct(to) => cfg.plt_entry_at(to).is_some(),
        Callee::Slot(_) => true,
        Callee::Unknown => branch.kind == BranchKind::Call,
    };
    let functions = cfg.functions().iter();
    let direct = functions.filter(|function| cfg.branches_in(function).iter().any(is_late));
    let mut waiting: Vec<Vaddr> = direct.map(|function| function.entry).collect();
    let mut found: HashSet<Vaddr> = waiting.iter().copied().collect();
    while let Some(entry) = waiting.pop() {
        waiting.extend(
            cfg.callers(entry)
                .into_iter()
                .filter(|&at| found.insert(at)),
        );
    }
    found.retain(|&entry| cfg.is_callable(entry));
    found
}

impl Points {
    pub fn find(target: &Target, members: &[MemberPlan]) -> Self {
        let wrappers: HashSet<Place> = target.wrappers().collect();
        let is_candidate = |at: &Place| !target.is_protocol(at.member()) && !wrappers.contains(at);
        let mut points = Self {
            branches: HashMap::new(),
            indirect: HashSet::new(),
            entries: HashSet::new(),
        };
        for (index, (member, plan)) in target.members.iter().zip(members).enumerate() {
            let here = |address| Place::new(index, address);
            let entries = plan.gates.gates.iter().map(|gate| here(gate.entry));
            points.entries.extend(entries.filter(is_candidate));
            let bindings = plan.bindings.iter();
            let bound: HashMap<Vaddr, Vaddr> =
                bindings.map(|b| (b.branch.at, b.function)).collect();
            let shortcuts: HashMap<Vaddr, Place> = plan.shortcuts.iter().copied().collect();
            let local = following_the_abi(&member.cfg);
            for branch in member.cfg.branches() {
                let function = match (member.cfg.slot_of(branch.target), branch.target) {
                    (Some(slot), _) => (bound.get(&branch.at).copied().map(here))
                        .or_else(|| shortcuts.get(&slot).copied()),
                    (None, Callee::Direct(to)) => local.contains(&to).then(|| here(to)),
                    _ => None,
                };
                if let Some(function) = function.filter(|f| is_candidate(f) && can_retarget(branch))
                {
                    points.branches.insert(here(branch.at), (*branch, function));
                } else if function.is_none() && !matches!(branch.target, Callee::Direct(_)) {
                    points.indirect.insert(here(branch.at));
                }
            }
        }
        points
    }

    pub fn of(&self, Call(from, function): Call) -> Option<Point> {
        match from.filter(|at| !self.indirect.contains(at)) {
            Some(at) => (self.branches.get(&at)?.1 == function).then_some(Point::Branch(at)),
            None => (self.entries.contains(&function)).then_some(Point::Entry(function)),
        }
    }

    /// The branch at a point, with its library.
    pub fn branch(&self, point: Point) -> Option<(usize, Branch)> {
        let Point::Branch(at) = point else {
            return None;
        };
        Some((at.member(), self.branches.get(&at)?.0))
    }

    /// The function that a gate at a point would lead to, if one can stand there.
    pub fn function_behind(&self, point: Point) -> Option<Place> {
        match point {
            Point::Branch(at) => Some(self.branches.get(&at)?.1),
            Point::Entry(at) => self.entries.get(&at).copied(),
        }
    }

    /// Each with its function.
    pub fn all(&self) -> impl Iterator<Item = (Point, Place)> {
        let branches = self.branches.iter();
        (branches.map(|(&at, &(_, function))| (Point::Branch(at), function)))
            .chain(self.entries.iter().map(|&at| (Point::Entry(at), at)))
    }
}
