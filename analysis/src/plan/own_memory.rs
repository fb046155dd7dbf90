//! Memory that a library does not take from `malloc`: its mappings, and a pool of its own.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::slice;

use harden_cfg::{Branch, BranchKind};
use harden_elf::Vaddr;

use super::Binding;
use crate::Target;
use crate::profile::Place;

fn after(member: usize, call: &Branch) -> Place {
    Place::new(member, call.at + call.len.into())
}

/// The return addresses of the calls that map scratch memory. They are found in the code, since
/// which one runs depends on sizes that no driver could afford to trace.
pub fn scratch_mappings(target: &Target) -> BTreeSet<Place> {
    let mut sites = BTreeSet::new();
    for (index, member) in target.members.iter().enumerate() {
        let Some(rule) = &target.model_of(index).allocator.scratch_mappings else {
            continue;
        };
        let own = target.exported(&rule.except_under);
        let mut waiting: Vec<Vaddr> = own
            .filter_map(|at| (at.member() == index).then_some(at.address()))
            .collect();
        let mut excepted = BTreeSet::new();
        while let Some(entry) = waiting.pop() {
            if excepted.insert(Place::new(index, entry)) {
                waiting.extend(member.cfg.callees(entry));
            }
        }
        let maps = |call: &&Branch| {
            let mut names = harden_runtime::MAPPINGS.iter().map(|pair| pair.0);
            call.kind == BranchKind::Call
                && (member.symbol_behind(call)).is_some_and(|s| names.any(|name| name == s.name))
        };
        let is_scratch = |site: &Place| {
            (target.function_of(site.call())).is_some_and(|entry| !excepted.contains(&entry))
        };
        let calls = member.cfg.branches().iter().filter(maps);
        sites.extend(calls.map(|call| after(index, call)).filter(is_scratch));
    }
    sites
}

/// The calls that ask for the library's pool, by return address, each bound to the ordinary wrapper.
///
/// The pool also serves the program, so it cannot be keyed. A site whose objects are protected
/// leaves it instead, for a heap that is locked and wiped as well.
pub fn pooled_calls(target: &Target) -> BTreeMap<Place, Binding> {
    let mut calls = BTreeMap::new();
    for (index, member) in target.members.iter().enumerate() {
        let entry_of = |name| {
            let mut entries = target.exported(slice::from_ref(name));
            Some(entries.find(|at| at.member() == index)?.address())
        };
        let mut ordinary = HashMap::new();
        for (pooled, plain) in &target.model_of(index).allocator.pooled {
            if let Some((pooled, plain)) = entry_of(pooled).zip(entry_of(plain)) {
                let entries = [Some(pooled), member.forwarded(pooled)];
                ordinary.extend(entries.into_iter().flatten().map(|entry| (entry, plain)));
            }
        }
        for &branch in member.cfg.branches() {
            let plain = (member.cfg.resolve(branch.target)).and_then(|to| ordinary.get(&to));
            if let (BranchKind::Call, Some(&function)) = (branch.kind, plain) {
                calls.insert(after(index, &branch), Binding { branch, function });
            }
        }
    }
    calls
}

/// Adds a member's share of `calls` to its bindings. Returns each wrapper with its replacement.
pub fn leave_pool(
    target: &Target,
    index: usize,
    calls: &[(usize, Binding)],
    bindings: &mut Vec<Binding>,
) -> BTreeSet<(Vaddr, Vaddr)> {
    let mut pairs = BTreeSet::new();
    for &(_, call) in calls.iter().filter(|call| call.0 == index) {
        let pooled = target.members[index].cfg.resolve(call.branch.target);
        pairs.extend(pooled.map(|pooled| (pooled, call.function)));
        bindings.retain(|other| other.branch.at != call.branch.at);
        bindings.push(call);
    }
    pairs
}
