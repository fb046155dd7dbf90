//! Decides which functions run with the domain open, and where it is opened for them.
//!
//! A function is *open* if its frame holds secrets, or if its own instructions touch protected
//! memory. A call is *needy* if it leads to such a function with something for it to touch, or hands
//! protected memory to foreign code. A needy call gets a gate of its own, so the same function
//! stays closed to other callers. Its function is made open in place of that where the call cannot
//! take a gate, serves callers that need none, or would cross it too often.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use harden_cfg::BranchKind;
use serde::{Deserialize, Serialize};

use super::code::libc::Work;
use super::code::{Call, Callee, Code};
use super::pointers::{Flow, Pointers, each_bit};
use super::secrets::Secrets;
use super::stores::Store;
use super::trace::Trace;
use crate::profile::{Cost, Place};

/// A function of up to this many instructions passes for a wrapper, whose callers know better.
const WRAPPER_SIZE: usize = 80;
/// A call that makes this many accesses pays for its gate, however often it is made.
const LONG_CALL: u64 = 3000;
/// One that makes fewer than these, so often, is hot whatever surrounds it.
const SHORT_CALL: u64 = 300;
const OFTEN: u64 = 2000;
/// A function that only works on memory, and would cross this many gates, gets one instead.
const MANY_GATES: usize = 4;
const MOST_TAIL_CALLS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Why {
    /// The trace saw the access.
    Traced,
    /// A pointer to a secret can get there.
    Inferred,
}

/// What an open function needs the domain for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Need {
    /// Whoever calls it.
    always: bool,
    /// When one of these arguments points to a secret.
    arguments: u8,
}

pub struct Opening<'a> {
    code: &'a Code,
    trace: &'a Trace<'a>,
    pointers: &'a Pointers<'a>,
    for_pools: &'a BTreeSet<Place>,
    store: &'a Store,
    open: BTreeMap<Place, Need>,
    pub needy: BTreeMap<Place, Why>,
    /// Needy calls that have no gate, and count on their function being open.
    relying: HashSet<Place>,
    pub entries: BTreeMap<Place, Why>,
    /// A call and its parent, on the way to a traced access.
    needy_pairs: HashSet<(Place, Place)>,
    /// Open functions that a traced access needed.
    traced: HashSet<Place>,
    /// Open functions with a way in that no gate can stand on.
    pub unreachable: BTreeSet<Place>,
    decided: HashMap<Place, bool>,
    changed: bool,
}

pub fn is_hot(cost: Option<&Cost>) -> bool {
    cost.is_some_and(|cost| cost.calls >= OFTEN && cost.accesses / cost.calls < SHORT_CALL)
}

impl<'a> Opening<'a> {
    pub fn plan(
        code: &'a Code,
        trace: &'a Trace,
        pointers: &'a Pointers,
        secrets: &'a Secrets,
    ) -> Self {
        let pairs = secrets.touches.iter().flat_map(|touch| touch.windows(2));
        let mut opening = Self {
            code,
            trace,
            pointers,
            for_pools: &secrets.for_pools,
            store: &secrets.store,
            open: BTreeMap::new(),
            needy: BTreeMap::new(),
            relying: HashSet::new(),
            entries: BTreeMap::new(),
            needy_pairs: pairs.map(|pair| (pair[0], pair[1])).collect(),
            traced: HashSet::new(),
            unreachable: BTreeSet::new(),
            decided: HashMap::new(),
            changed: true,
        };
        opening.add_direct_needs(secrets);
        while std::mem::take(&mut opening.changed) {
            secrets
                .touches
                .iter()
                .for_each(|touch| opening.climb(touch));
            for (entry, need) in opening.open.clone() {
                opening.add_ways_in(entry, need);
            }
            for at in opening.needy.keys().copied().collect::<Vec<_>>() {
                opening.place_gate(at);
            }
        }
        opening
    }

    pub fn open_functions(&self) -> impl Iterator<Item = Place> {
        self.open.keys().copied()
    }

    /// The needy calls that get a gate: not those that are open already, nor those whose callee has one.
    pub fn gated_calls(&self) -> impl Iterator<Item = (Place, Why)> {
        self.needy
            .iter()
            .map(|(&at, &why)| (at, why))
            .filter(|&(at, _)| {
                let owner = self.code.owner(at);
                let is_open = owner.is_some_and(|entry| {
                    self.open.get(&entry).is_some_and(|need| need.always)
                        || self.entries.contains_key(&entry)
                });
                !is_open && !self.relying.contains(&at) && !self.has_gate_behind(at)
            })
    }

    fn has_gate_behind(&self, at: Place) -> bool {
        self.code
            .call_at(at)
            .is_some_and(|call| match &call.callee {
                Callee::Own(callee) => self.entries.contains_key(callee),
                Callee::Library(_) => true,
                _ => false,
            })
    }

    fn make_open(&mut self, entry: Place, always: bool, arguments: u8) {
        let before = self.open.get(&entry).copied();
        let need = self.open.entry(entry).or_default();
        need.always |= always;
        need.arguments |= arguments;
        self.changed |= before != Some(*need);
    }

    fn make_needy(&mut self, at: Place, why: Why) {
        self.changed |= !self.needy.contains_key(&at);
        let known = self.needy.entry(at).or_insert(why);
        *known = why.min(*known);
    }

    /// The secret pointers among some arguments of a call.
    fn passed(&self, entry: Place, call: &Call, mask: u8) -> Option<Flow> {
        let values = each_bit(mask)
            .map(|index| call.arguments[index])
            .chain(call.stacked);
        values
            .filter_map(|value| self.pointers.secret(entry, value))
            .reduce(|mut all, one| {
                all |= one;
                all
            })
    }

    fn add_direct_needs(&mut self, secrets: &Secrets) {
        let code = self.code;
        for &entry in secrets.frames.union(&secrets.store.users) {
            self.make_open(entry, true, 0);
        }
        let mut references = HashSet::new();
        for (variables, file) in secrets.variables.iter().zip(code.first..) {
            let all = variables.moved.iter().flat_map(|moved| &moved.references);
            references.extend(all.map(|&at| Place::new(file, at)));
        }
        for at in references.into_iter().filter(|&at| code.touches_memory(at)) {
            code.owner(at)
                .into_iter()
                .for_each(|entry| self.make_open(entry, true, 0));
        }
        for (&entry, routine) in &code.routines {
            for &(_, value) in &routine.notes.accesses {
                if let Some(flow) = self.pointers.secret(entry, value) {
                    self.make_open(entry, flow.is_own_secret(), flow.arguments);
                }
            }
            for (at, call) in code.sites(entry) {
                let is_needy = match &call.callee {
                    Callee::Own(_) => self.passed(entry, call, 0).is_some(),
                    Callee::Library(_) => false,
                    Callee::Unknown if self.trace.targets.contains_key(&at) => false,
                    _ => self
                        .passed(entry, call, self.pointers.used_by(call))
                        .is_some(),
                };
                let passes_environment = code.work(call) == Some(Work::Exec);
                if is_needy || (passes_environment && !secrets.environment.is_empty()) {
                    self.make_needy(at, Why::Inferred);
                }
            }
        }
    }

    /// Goes up a traced access's calls for as long as their functions are open.
    fn climb(&mut self, touch: &[Place]) {
        let code = self.code;
        let Some(mut function) = code.owner(touch[0]) else {
            return;
        };
        match code.call_at(touch[0]).map(|call| &call.callee) {
            Some(Callee::Library(_)) => return,
            Some(_) => self.make_needy(touch[0], Why::Traced),
            None => self.make_open(function, false, 0),
        }
        let mut calls = touch[1..].iter();
        while self.open.contains_key(&function) {
            self.changed |= self.traced.insert(function);
            let site = calls.next().and_then(|&at| Some((at, code.call_at(at)?)));
            let callee = site.and_then(|(_, call)| match call.callee {
                Callee::Own(callee) => Some(callee),
                _ => None,
            });
            if callee != Some(function) && code.address_taken.contains(&function) {
                self.add_entry(function, Why::Traced, site.map(|site| site.0));
            }
            let targets = site.and_then(|(at, _)| self.trace.targets.get(&at));
            match (callee, targets) {
                (Some(first), _) => self.follow_tail_calls(first, function, 0),
                (None, Some(all)) => all
                    .iter()
                    .any(|&first| self.follow_tail_calls(first, function, 0)),
                (None, None) => {
                    let jumpers = code
                        .callers(function)
                        .iter()
                        .filter_map(|&at| code.owner(at));
                    let unknown = jumpers.filter(|first| code.address_taken.contains(first));
                    unknown
                        .filter(|&first| self.follow_tail_calls(first, function, 0))
                        .count()
                        > 0
                }
            };
            let leads_to_open = callee.is_some_and(|callee| self.open.contains_key(&callee));
            let Some((at, owner)) = site.and_then(|(at, _)| Some((at, code.owner(at)?))) else {
                return;
            };
            if !leads_to_open && !self.needy.contains_key(&at) {
                if callee.is_none() && is_hot(self.trace.costs.get(&at)) {
                    self.make_needy(at, Why::Traced);
                }
                return;
            }
            self.traced.extend(callee);
            self.make_needy(at, Why::Traced);
            function = owner;
        }
    }

    /// A touch lists only calls. Marks the jumps from a callee to the function that ran, if any do.
    fn follow_tail_calls(&mut self, from: Place, to: Place, depth: usize) -> bool {
        let (code, trace) = (self.code, self.trace);
        let mut found = from == to;
        for (at, call) in code
            .sites(from)
            .filter(|_| from != to && depth < MOST_TAIL_CALLS)
        {
            let next = match call.callee {
                Callee::Own(next) if call.branch.kind != BranchKind::Call && trace.ran(at) => next,
                _ => continue,
            };
            if self.follow_tail_calls(next, to, depth + 1) {
                found = true;
                if self.open.contains_key(&next) {
                    self.traced.insert(next);
                    self.make_needy(at, Why::Traced);
                }
            }
        }
        found
    }

    fn add_entry(&mut self, function: Place, why: Why, called_from: Option<Place>) {
        let is_doubtful = self.code.may_be_no_function(function) && !self.trace.ran(function);
        if is_doubtful
            || self.entries.contains_key(&function)
            || self.store.helpers.contains(&function)
        {
            return;
        }
        if self.code.can_pass_gate(function) {
            self.entries.insert(function, why);
            self.changed = true;
        } else if let Some(at) = called_from {
            self.make_needy(at, why);
        } else if why == Why::Traced {
            self.unreachable.insert(function);
        }
    }

    fn add_ways_in(&mut self, function: Place, need: Need) {
        let (code, trace) = (self.code, self.trace);
        let callers = code.callers(function);
        let is_idle = |at: &Place| trace.ran(*at) && self.needy.get(at) != Some(&Why::Traced);
        let is_dedicated = self.traced.contains(&function) && !callers.iter().any(is_idle);
        let is_given = need.arguments != 0 && callers.is_empty();
        if code.address_taken.contains(&function) && (need.always || is_dedicated || is_given) {
            self.add_entry(function, Why::Inferred, None);
        }
        for &at in callers {
            let Some((owner, call)) = code.owner(at).zip(code.call_at(at)) else {
                continue;
            };
            if need.always
                || (is_dedicated && !trace.ran(at))
                || self.passed(owner, call, need.arguments).is_some()
            {
                self.make_needy(at, Why::Inferred);
            }
        }
    }

    /// Whether a small function's call also served callers that needed no secret.
    fn is_shared(&self, at: Place, owner: Place, call: &Call) -> bool {
        let (code, trace) = (self.code, self.trace);
        let is_small = code.routines[&owner].notes.instruction_count <= WRAPPER_SIZE;
        let parents = match call.branch.kind {
            BranchKind::Call => trace.parents.get(&at).map_or(&[][..], Vec::as_slice),
            _ if matches!(call.callee, Callee::Own(_)) => &[],
            _ => code.callers(owner),
        };
        let is_idle =
            |&parent: &Place| trace.ran(parent) && !self.needy_pairs.contains(&(at, parent));
        is_small && trace.ran(at) && parents.iter().any(is_idle) && !code.callers(owner).is_empty()
    }

    fn is_crossed_often(&self, at: Place, owner: Place) -> bool {
        let cost = self.trace.costs.get(&at);
        let is_long = cost.is_some_and(|cost| cost.accesses / cost.calls.max(1) >= LONG_CALL);
        let needy = self
            .code
            .sites(owner)
            .filter(|(at, _)| self.needy.contains_key(at));
        let has_many = self.code.is_pure_function(owner) && needy.count() >= MANY_GATES;
        let is_too_wide = self.for_pools.contains(&at) && self.code.calculates_addresses(owner);
        !is_long && !is_too_wide && (has_many || is_hot(cost) || self.code.is_in_pure_loop(at))
    }

    fn place_gate(&mut self, at: Place) {
        let code = self.code;
        let Some((owner, call)) = code.owner(at).zip(code.call_at(at)) else {
            return;
        };
        let has_gate = self.has_gate_behind(at);
        let can_gate = *self
            .decided
            .entry(at)
            .or_insert_with(|| code.can_gate(at, call));
        let (mask, is_always) = match &call.callee {
            Callee::Own(callee) => {
                let need = self.open.get(callee).copied().unwrap_or_default();
                (need.arguments, need.always)
            }
            _ => (self.pointers.used_by(call), false),
        };
        let flow = self.passed(owner, call, mask).unwrap_or_default();
        let always = is_always || flow.is_own_secret();
        if !has_gate && (!can_gate || (!always && self.is_shared(at, owner, call))) {
            self.relying.insert(at);
            let is_unexplained = self.needy[&at] == Why::Inferred && flow.arguments == 0;
            self.make_open(owner, always || is_unexplained, flow.arguments);
        } else if self.is_crossed_often(at, owner) {
            self.make_open(owner, always, flow.arguments);
        }
    }
}
