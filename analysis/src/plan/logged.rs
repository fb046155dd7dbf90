//! Adds the gates that a log of violations asks for.
//!
//! | The access was made | The gate goes |
//! |---|---|
//! | In a library that holds the secrets | On the call into that library |
//! | By the C library, for other code | On that call alone, so that the same function stays closed to others |
//! | By the program or a protocol library | Around the instructions, or on the call to their function if they are dense |

use std::collections::{BTreeMap, BTreeSet, HashSet};

use harden_cfg::{Branch, BranchKind, Cfg, Target as Callee};
use harden_elf::Vaddr;

use super::long_term::{self, GateReason, InnerGate, Point, Points};
use super::runs::{self, Accesses, Run};
use super::{Warning, warnings};
use crate::profile::Place;
use crate::violations::{Domain, Location, Log, Violation};
use crate::{C_LIBRARY, Target};

/// Gates in code that the traced plan leaves closed. Files count as in [`Target::code`].
#[derive(Default)]
pub struct Logged {
    pub calls: BTreeMap<Place, (Branch, Domain)>,
    pub runs: Vec<(usize, Run)>,
    pub warnings: Vec<Warning>,
}

struct Planner<'a> {
    target: &'a Target,
    points: &'a Points,
    inner: &'a mut BTreeMap<Point, InnerGate>,
    /// The traced plan's gates that close the domain.
    closing: HashSet<Point>,
    logged: Logged,
    following_the_abi: BTreeMap<usize, HashSet<Vaddr>>,
    /// By function: its accesses, and the return addresses of the calls that led to them.
    direct: BTreeMap<Place, (Accesses, Vec<Option<Place>>)>,
}

pub fn plan(
    target: &Target,
    log: &Log,
    points: &Points,
    inner: &mut BTreeMap<Point, InnerGate>,
) -> Logged {
    let closing = inner.iter().filter(|(_, gate)| !gate.opens());
    let mut planner = Planner {
        closing: closing.map(|(&point, _)| point).collect(),
        target,
        points,
        inner,
        logged: Logged::default(),
        following_the_abi: BTreeMap::new(),
        direct: BTreeMap::new(),
    };
    let unmet = log.violations.iter().filter(|v| planner.meet(v).is_none());
    let unmet: BTreeSet<&Location> = unmet.map(|violation| &violation.calls[0]).collect();
    planner.logged.warnings = unmet
        .into_iter()
        .map(|at| unmet_warning(target, at))
        .collect();
    planner.enclose_direct_accesses();
    planner.logged
}

fn unmet_warning(target: &Target, Location(file, at): &Location) -> Warning {
    let file = match file.is_empty() {
        true => warnings::file_name(&target.input),
        false => file.clone(),
    };
    Warning::new(
        file,
        format!(
            "the logged access at {at:#x} can be given no gate, and is still a violation; only \
             direct calls and plain instructions of the input and its bundled libraries can"
        ),
    )
}

fn call_returning_to(cfg: &Cfg, address: Vaddr) -> Option<Branch> {
    let block = cfg.block_containing(Vaddr(address.0.checked_sub(1)?))?;
    let branch = cfg.branch_at(block.last())?;
    (block.end == address && branch.kind == BranchKind::Call).then_some(*branch)
}

impl Planner<'_> {
    fn place(&self, Location(file, at): &Location) -> Option<Place> {
        let members = &self.target.members;
        let index = match file.is_empty() {
            true => members.len(),
            false => members.iter().position(|member| member.soname == *file)?,
        };
        Some(Place::new(index, Vaddr(*at)))
    }

    fn holds_secrets(&self, at: Place) -> bool {
        at.member() < self.target.members.len() && !self.target.is_protocol(at.member())
    }

    fn call_before(&self, returns_to: Place) -> Option<(Place, Branch)> {
        let (_, cfg) = self.target.code(returns_to.member())?;
        let branch = call_returning_to(cfg, returns_to.address())?;
        Some((Place::new(returns_to.member(), branch.at), branch))
    }

    fn meet(&mut self, violation: &Violation) -> Option<()> {
        let calls = violation.calls.iter().enumerate();
        let mut frames =
            (calls.filter(|(_, at)| at.0 != C_LIBRARY)).map(|(depth, at)| (depth, self.place(at)));
        let (depth, first) = frames.next()?;
        let (first, callers): (Place, Vec<_>) = (first?, frames.map(|frame| frame.1).collect());
        if self.holds_secrets(first) && violation.domain == Domain::LongTerm {
            return self.open_library(first, &callers);
        }
        if depth > 0 {
            return self.gate_call(first, violation.domain);
        }
        let (_, cfg) = self.target.code(first.member())?;
        let entry = cfg.function_containing(first.address())?.entry;
        runs::can_enclose(cfg, first.address()).then_some(())?;
        let (accesses, reached_from) = self
            .direct
            .entry(Place::new(first.member(), entry))
            .or_default();
        let domain = accesses.entry(first.address()).or_insert(violation.domain);
        *domain = violation.domain.max(*domain);
        let is_called_directly = violation.calls.get(1).is_some_and(|at| at.0 != C_LIBRARY);
        reached_from.push(
            callers
                .first()
                .copied()
                .flatten()
                .filter(|_| is_called_directly),
        );
        Some(())
    }

    /// An admission covers the whole call into the library, so the log has only its first access.
    fn open_library(&mut self, first: Place, callers: &[Option<Place>]) -> Option<()> {
        let within = callers
            .iter()
            .map_while(|at| at.filter(|&at| self.holds_secrets(at)));
        let within: Vec<Place> = within.collect();
        let points = within.iter().filter_map(|&at| self.call_before(at));
        let points: Vec<Point> = points.map(|(at, _)| Point::Branch(at)).collect();
        // The code below a gate that closed the domain needed it after all.
        if let Some(point) = points.iter().find(|point| self.closing.contains(point)) {
            self.inner.remove(point);
            return Some(());
        }
        let caller = callers.get(within.len()).copied().flatten();
        if caller.is_some_and(|at| self.gate_call(at, Domain::LongTerm).is_some()) {
            return Some(());
        }
        let outermost = within.last().map_or(first, |at| at.call());
        let entry = self.target.function_of(outermost).map(Point::Entry);
        let mut candidates = entry.into_iter().chain(points.into_iter().rev());
        candidates.find_map(|point| self.gate_point(point))
    }

    fn gate_point(&mut self, point: Point) -> Option<()> {
        let function = self.points.function_behind(point)?;
        let reason = GateReason::Logged;
        self.inner.insert(point, InnerGate { function, reason });
        Some(())
    }

    fn gateable_call(&mut self, returns_to: Place) -> Option<(Place, Branch)> {
        let (at, branch) = self.call_before(returns_to)?;
        let (_, cfg) = self.target.code(at.member())?;
        let local = self.following_the_abi.entry(at.member());
        let local = local.or_insert_with(|| long_term::following_the_abi(cfg));
        let follows_the_abi = cfg.slot_of(branch.target).is_some()
            || matches!(branch.target, Callee::Direct(to) if local.contains(&to));
        (follows_the_abi && long_term::can_retarget(&branch)).then_some((at, branch))
    }

    fn gate_call(&mut self, returns_to: Place, domain: Domain) -> Option<()> {
        let (at, branch) = self.gateable_call(returns_to)?;
        if self.gate_point(Point::Branch(at)).is_none() {
            let gate = self.logged.calls.entry(at).or_insert((branch, domain));
            gate.1 = gate.1.max(domain);
        }
        Some(())
    }

    fn enclose_direct_accesses(&mut self) {
        let target = self.target;
        for (entry, (accesses, callers)) in std::mem::take(&mut self.direct) {
            let code = target.code(entry.member());
            let found =
                code.and_then(|(image, cfg)| Some((image, cfg, cfg.function_at(entry.address())?)));
            let Some((image, cfg, function)) = found else {
                continue;
            };
            // A gate on a call would also open the domain for all that the function calls.
            let calls_own_code = (cfg.branches_in(function).iter())
                .any(|branch| cfg.slot_of(branch.target).is_none());
            let mut leads_here = |at: &Option<Place>| {
                let call = at.and_then(|at| self.gateable_call(at));
                call.is_some_and(|(at, branch)| {
                    at.member() == entry.member()
                        && branch.target == Callee::Direct(entry.address())
                })
            };
            let domain = accesses
                .values()
                .copied()
                .max()
                .unwrap_or(Domain::Connection);
            if !calls_own_code
                && runs::is_dense(image, cfg, function, &accesses)
                && callers.iter().all(&mut leads_here)
            {
                for at in callers.into_iter().flatten() {
                    self.gate_call(at, domain);
                }
            } else {
                let runs = runs::plan(cfg, function, &accesses).into_iter();
                self.logged
                    .runs
                    .extend(runs.map(|run| (entry.member(), run)));
            }
        }
    }
}
