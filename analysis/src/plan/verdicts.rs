//! Finds the calls to the allocator's wrappers whose heap does not depend on their own caller.
//!
//! Such a call can name its heap, which spares the runtime a walk through the tree. The answer is
//! the tree's, so a call that is not listed here is only slower.

use std::collections::{HashMap, HashSet};

use harden_cfg::{Branch, BranchKind, StackArguments, Target as Callee};
use harden_elf::Vaddr;

use super::{Edge, Next};
use crate::Target;
use crate::profile::Place;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Answer {
    Ordinary,
    Connection,
    /// Protected; the long-term heap's tree says where, if that domain is open.
    Either,
}

pub struct Verdict {
    /// A five-byte call.
    pub call: Vaddr,
    /// The wrapper, or its PLT entry.
    pub callee: Vaddr,
    pub answer: Answer,
}

/// Functions that do nothing but jump to a wrapper, so that their callers are the sites.
fn forwarders(target: &Target, wrappers: &HashSet<Place>) -> Vec<Place> {
    let mut found = Vec::new();
    for (index, member) in target.members.iter().enumerate() {
        let is_wrapper = |to| wrappers.contains(&Place::new(index, to));
        let entries = member.exports().map(|symbol| symbol.value);
        let forwarding = entries.filter(|&entry| member.forwarded(entry).is_some_and(is_wrapper));
        found.extend(forwarding.map(|entry| Place::new(index, entry)));
    }
    found
}

/// `protected` answers for a site whose objects always are, unless the runtime must find the site.
pub fn plan(
    target: &Target,
    edges: &[Edge],
    protected: &dyn Fn(Place) -> Option<Answer>,
    index: usize,
    bound: &[super::Binding],
) -> Vec<Verdict> {
    let member = &target.members[index];
    let wrappers: HashSet<Place> = target.single_wrappers().collect();
    // The stub that names the heap makes a call of its own, and passes on only registers.
    let takes_registers = |at: &Place| {
        let owner = &target.members[at.member()];
        owner.cfg.stack_arguments(&owner.image, at.address()) == StackArguments::Bytes(0)
    };
    // A hidden wrapper may first grow a pool, and that allocation would take the answer.
    let named: HashSet<Place> = target.named_wrappers().collect();
    let simple: HashSet<Place> = (named.iter().copied().chain(forwarders(target, &named)))
        .filter(takes_registers)
        .collect();
    let names: HashSet<&str> = (target.members.iter().enumerate())
        .flat_map(|(owner, library)| library.exports().map(move |symbol| (owner, symbol)))
        .filter(|(owner, symbol)| simple.contains(&Place::new(*owner, symbol.value)))
        .map(|(_, symbol)| symbol.name.as_str())
        .collect();
    let bound: HashMap<Vaddr, Vaddr> = bound.iter().map(|b| (b.branch.at, b.function)).collect();
    let root: HashMap<Place, Next> = (edges.iter().filter(|edge| edge.node == 0))
        .filter_map(|edge| Some((edge.place?, edge.next)))
        .collect();

    let decide = |call: &Branch| {
        let (BranchKind::Call, Callee::Direct(callee), 5) = (call.kind, call.target, call.len)
        else {
            return None;
        };
        let calls_wrapper = match member.symbol_behind(call) {
            Some(symbol) => names.contains(symbol.name.as_str()),
            None => simple.contains(&Place::new(index, callee)),
        };
        if !calls_wrapper || wrappers.contains(&target.function_of(Place::new(index, call.at))?) {
            return None;
        }
        let site = Place::new(index, call.at + call.len.into());
        let answer = match root.get(&site) {
            None => Answer::Ordinary,
            Some(Next::Leaf) => protected(site)?,
            Some(Next::Node(..)) => return None,
        };
        Some(Verdict {
            call: call.at,
            callee: bound.get(&call.at).copied().unwrap_or(callee),
            answer,
        })
    };
    member.cfg.branches().iter().filter_map(decide).collect()
}
