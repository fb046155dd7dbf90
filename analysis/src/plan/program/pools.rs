//! Finds the program's own allocators that may hand keyed memory to any of their callers.
//!
//! A rule keys a pool's block by the call that happened to ask for it, and a keyed piece may join a
//! free list. So code that met only ordinary pieces in a trace can meet keyed ones later. Gates on
//! all of it would open most of a program. It is admitted to the pool's pages instead, and has gates
//! only where admissions would not work or would cost too much.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::code::libc::{self, Work};
use super::code::{Callee, Code, Source};
use super::secrets::Secrets;
use super::trace::{Trace, chain_of};
use crate::profile::Place;
use crate::profile::workload::{Holder, Touch};

/// A block is made by the allocator, or by a function that it calls to grow.
const LAYERS: usize = 2;
/// An admission costs as much as this many gates.
const OFTEN: u64 = 256;
/// Their buffers lie behind a pointer, where a gate that checks arguments would not see them.
pub const GATHERING: &str = "readv writev preadv pwritev preadv2 pwritev2 sendmsg recvmsg sendmmsg \
    recvmmsg vmsplice ioctl";

#[derive(Default)]
pub struct Pools {
    /// The allocators with both keyed and ordinary blocks.
    pub whole: BTreeSet<Place>,
    /// The last return address of each rule that keys a pool's memory.
    pub rule_ends: BTreeSet<Place>,
    /// Of all their memory, keyed or not.
    pub touches: BTreeSet<Touch>,
    /// Those that must count as touches of a secret.
    pub gated: BTreeSet<Touch>,
    /// Instructions that touched allocated memory, and none of a pool's.
    pub strangers: HashSet<Place>,
    /// The first place of each of `touches`.
    pub users: HashSet<Place>,
}

/// An allocator, and the calls by which it made blocks, if those are what shows it to be one.
type Allocator = (Place, Vec<Place>);

/// Without this, whatever a function leaves in rax would pass for its result.
fn uses_result(code: &Code, returns_to: Place) -> bool {
    let call = code.call_before(returns_to);
    let found = call.and_then(|at| Some((at, code.routine(code.owner(at)?)?)));
    found.is_some_and(|(at, routine)| {
        let accessed = routine.notes.accesses.iter().map(|access| access.1);
        let stored = routine.notes.stores.iter().map(|store| store.1);
        let passed = routine.calls.iter().flat_map(|call| call.arguments);
        let values = accessed.chain(stored).chain(passed);
        (values.chain([routine.returned]))
            .any(|value| value.sources().any(|source| source == at.address().0))
    })
}

/// The innermost function of a chain that may return memory which it has kept, not just made.
pub fn allocator_in(code: &Code, calls: &[Place]) -> Option<Allocator> {
    let mut layers = 0;
    for (depth, pair) in calls.windows(2).enumerate() {
        let at = code.call_before(pair[0])?;
        let entry = code.owner(at)?;
        let routine = code.routine(entry)?;
        let is_global = |at| matches!(routine.notes.sources.get(&at), Some(Source::Global(_)));
        let returned = routine.returned;
        if (returned.loaded || returned.sources().any(is_global)) && uses_result(code, pair[1]) {
            return Some((entry, calls[..depth].to_vec()));
        }
        layers += usize::from(returned.sources().all(|source| source != at.address().0));
        if layers == LAYERS {
            break;
        }
    }
    None
}

/// The holders that each allocator hands out, or hands out pieces of.
fn families<'a>(code: &Code, trace: &Trace<'a>) -> BTreeMap<Allocator, BTreeSet<&'a Holder>> {
    let mut families: BTreeMap<Allocator, BTreeSet<&Holder>> = BTreeMap::new();
    for holder in trace.workload.holders.keys() {
        let allocator = match holder {
            Holder::Heap { .. } | Holder::Mapping { .. } => {
                allocator_in(code, &trace.chain(holder))
            }
            Holder::Pool { allocator, .. } => trace.place(*allocator).map(|at| (at, Vec::new())),
            _ => None,
        };
        if let Some(allocator) = allocator {
            families.entry(allocator).or_default().insert(holder);
        }
    }
    families.retain(|(entry, below), holders| {
        let is_piece = |holder: &&Holder| matches!(holder, Holder::Pool { .. });
        if holders.iter().any(is_piece) {
            holders.retain(is_piece);
            return code.may_recycle(*entry);
        }
        let callers = |holder: &&Holder| trace.chain(holder).split_off(below.len() + 1);
        BTreeSet::from_iter(holders.iter().map(callers)).len() > 1
    });
    // A pool's first block may be made elsewhere, so that only the tracer can tell whose it is.
    let mut traced: BTreeMap<Place, BTreeSet<&Holder>> = BTreeMap::new();
    for (allocator, block) in &trace.workload.pools {
        if let Some(entry) = trace.place(*allocator) {
            traced.entry(entry).or_default().insert(block);
        }
    }
    for (entry, blocks) in traced {
        // A parser's results advance through buffers too, but it makes none.
        let mut calls = blocks.iter().flat_map(|block| trace.chain(block));
        if calls.any(|at| code.owner(at.call()) == Some(entry)) {
            let family = families.entry((entry, Vec::new())).or_default();
            family.extend(blocks);
        }
    }
    families
}

/// The kernel reports closed memory with no fault.
fn cannot_be_admitted(code: &Code, at: Place) -> bool {
    code.call_at(at).is_some_and(|call| {
        let gathers = |name| libc::is_named(name, GATHERING);
        call.callee.name().is_some_and(gathers)
            || code.work(call) == Some(Work::Exec)
            || (code.work(call) == Some(Work::System) && !code.can_gate(at, call))
    })
}

fn is_worth_a_gate(code: &Code, trace: &Trace, touch: &[Place]) -> bool {
    let is_often = |at: Place| trace.costs.get(&at).is_some_and(|cost| cost.calls >= OFTEN);
    match (code.call_at(touch[0]), code.owner(touch[0])) {
        (Some(call), _) => is_often(touch[0]) && !matches!(call.callee, Callee::Unknown),
        (None, Some(entry)) => {
            let mut calls = code.sites(entry).map(|site| site.0);
            !code.calculates_addresses(entry)
                && (touch.get(1).copied().is_some_and(is_often) || calls.any(is_often))
        }
        (None, None) => false,
    }
}

fn touches_of(trace: &Trace, holder: &Holder) -> Vec<Touch> {
    let traced = trace.workload.touches.get(holder).into_iter().flatten();
    let own = traced.map(|touch| trace.touch(touch));
    own.filter(|touch| !touch.is_empty()).collect()
}

impl Pools {
    pub fn find(code: &Code, trace: &Trace, secrets: &Secrets) -> Self {
        let mut pools = Self::default();
        for ((entry, _), holders) in families(code, trace) {
            pools.add(code, trace, secrets, entry, holders);
        }
        pools.add_store(code, trace, secrets);
        if pools.touches.is_empty() {
            return pools;
        }
        pools.users = pools.touches.iter().map(|touch| touch[0]).collect();
        let allocated = (trace.workload.touches.keys()).filter(|one| chain_of(one).is_some());
        let touches = allocated.flat_map(|holder| touches_of(trace, holder));
        let firsts = touches.map(|touch| touch[0]);
        pools.strangers = firsts.filter(|at| !pools.users.contains(at)).collect();
        pools
    }

    /// A store has no ordinary blocks, but its code too meets pieces in ways that no trace saw.
    fn add_store(&mut self, code: &Code, trace: &Trace, secrets: &Secrets) {
        for block in &secrets.store.blocks {
            let calls = trace.chain(block);
            let end = secrets.rule_for(&calls).and_then(<[Place]>::last);
            self.rule_ends.extend(end.filter(|&&at| code.is_own(at)));
        }
        self.touches.extend(secrets.store.touches.iter().cloned());
    }

    fn add(
        &mut self,
        code: &Code,
        trace: &Trace,
        secrets: &Secrets,
        allocator: Place,
        holders: BTreeSet<&Holder>,
    ) {
        let rule_end = |holder: &Holder| secrets.rule_for(&trace.chain(holder))?.last().copied();
        let (keyed, ordinary): (Vec<&Holder>, Vec<&Holder>) = holders.iter().partition(|holder| {
            rule_end(holder).is_some() || secrets.has_moved(code, trace, holder)
        });
        if keyed.is_empty() || ordinary.is_empty() {
            return;
        }
        let ends = keyed.iter().map(|holder| rule_end(holder));
        let ends: Option<Vec<Place>> = ends.map(|end| end.filter(|&at| code.is_own(at))).collect();
        // The runtime knows a pool's pages only by an own call that made them.
        let is_known = ends.is_some();
        self.rule_ends.extend(ends.into_iter().flatten());
        if keyed.iter().any(|one| !matches!(one, Holder::Pool { .. })) {
            self.whole.insert(allocator);
        }
        for touch in ordinary.iter().flat_map(|one| touches_of(trace, one)) {
            if !is_known
                || cannot_be_admitted(code, touch[0])
                || is_worth_a_gate(code, trace, &touch)
            {
                self.gated.insert(touch);
            }
        }
        (self.touches).extend(holders.iter().flat_map(|one| touches_of(trace, one)));
    }
}
