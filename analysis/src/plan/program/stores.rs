//! Recognises a server that keeps its clients' secrets and hands them out again, as a cache does.
//!
//! Its secrets are its payload. They come in any size and by any request, and its allocators give
//! any block to any of them, so no workload can show every place. Such a *store* therefore has its
//! blocks keyed whoever asked for them. Nearly all that serves a request touches them, so that code
//! runs inside as a whole, traced or not, and a request crosses one gate.

use std::collections::{BTreeSet, HashSet};

use super::code::libc;
use super::code::{Callee, Code};
use super::pools::allocator_in;
use super::trace::Trace;
use crate::plan::Warning;
use crate::profile::Place;
use crate::profile::workload::{Holder, Touch};
use crate::sets::closure;

#[derive(Default)]
pub struct Store {
    /// The allocated memory that held a secret's copy. None, if the program is no store.
    pub blocks: BTreeSet<Holder>,
    /// Those of the program's own allocators that made such blocks.
    allocators: BTreeSet<Place>,
    /// Of the blocks, and of all other keyed allocations.
    pub touches: BTreeSet<Touch>,
    /// The functions that may touch that memory, and all that lead to them by direct calls.
    pub users: BTreeSet<Place>,
    /// Those, and all that they call in their own file.
    pub code: HashSet<Place>,
    /// Functions that only that code called through a pointer, and that only work on memory, as a
    /// hash does. Another caller can be admitted, so they are spared a gate's check on every key.
    pub helpers: HashSet<Place>,
}

fn is_block(holder: &Holder) -> bool {
    matches!(
        holder,
        Holder::Heap { .. } | Holder::Mapping { .. } | Holder::Pool { .. }
    )
}

/// The allocator of a block, and how many of its chain's calls lie within that.
fn maker_of(code: &Code, trace: &Trace, holder: &Holder) -> Option<(Place, usize)> {
    let is_whole = matches!(holder, Holder::Heap { .. } | Holder::Mapping { .. });
    let (entry, below) = is_whole.then(|| allocator_in(code, &trace.chain(holder)))??;
    Some((entry, below.len() + 1))
}

/// Whether a secret went from a block to a socket just as it was.
fn is_served(trace: &Trace, block: &Holder) -> bool {
    let mut touches = trace.workload.touches.get(block).into_iter().flatten();
    touches.any(|touch| {
        let mut outlets = trace.workload.outlets.keys();
        outlets
            .any(|outlet| outlet.copy && outlet.is_socket() && outlet.at.first() == touch.first())
    })
}

fn calls_one_of(code: &Code, at: Place, names: &str) -> bool {
    let name = code.call_at(at).and_then(|call| call.callee.name());
    name.is_some_and(|name| libc::is_named(name, names))
}

/// Whether a server read a secret into one allocator's block, and another made blocks only for such.
fn is_taken_in(code: &Code, trace: &Trace, blocks: &[&Holder]) -> bool {
    let maker = |holder: &Holder| maker_of(code, trace, holder).map(|(entry, _)| entry);
    let is_read_into = |block: &Holder| {
        let touches = trace.workload.touches.get(block).into_iter().flatten();
        let mut calls = touches.filter_map(|touch| trace.place(*touch.first()?));
        calls.any(|at| calls_one_of(code, at, "read readv recv recvfrom recvmsg"))
    };
    let public = trace.workload.holders.iter().filter(|h| !h.1.is_secret());
    let mixed: HashSet<Place> = public.filter_map(|(holder, _)| maker(holder)).collect();
    let keepers = blocks.iter().filter_map(|one| maker(one));
    let keepers = Vec::from_iter(keepers.filter(|entry| !mixed.contains(entry)));
    let mut buffers = blocks
        .iter()
        .filter(|one| is_read_into(one))
        .filter_map(|one| maker(one));
    let mut calls = trace
        .workload
        .calls
        .iter()
        .filter_map(|call| trace.place(call.0));
    buffers.any(|buffer| keepers.iter().any(|&keeper| keeper != buffer))
        && calls.any(|at| calls_one_of(code, at, "accept accept4"))
}

/// A callee in the same file, other than a static C library's.
pub fn local_callee(code: &Code, at: Place) -> Option<Place> {
    let call = code.call_at(at).filter(|call| code.work(call).is_none())?;
    match call.callee {
        Callee::Own(callee) if callee.member() == at.member() => Some(callee),
        _ => None,
    }
}

impl Store {
    pub fn recognise(code: &Code, trace: &Trace) -> Self {
        let holders = trace.workload.holders.iter();
        let secret = holders.filter(|(holder, held)| held.copy && is_block(holder));
        let blocks = Vec::from_iter(secret.map(|(holder, _)| holder));
        if !blocks.iter().any(|block| is_served(trace, block)) && !is_taken_in(code, trace, &blocks)
        {
            return Self::default();
        }
        let makers = blocks.iter().filter_map(|one| maker_of(code, trace, one));
        let allocators: BTreeSet<Place> = makers.map(|(entry, _)| entry).collect();
        let blocks = blocks.iter().filter(|_| !allocators.is_empty());
        Self {
            blocks: blocks.map(|&block| block.clone()).collect(),
            allocators,
            ..Self::default()
        }
    }

    /// How many calls the rule for one of its blocks needs: those of wrappers, up to the allocator.
    pub fn rule_length(
        &self,
        code: &Code,
        trace: &Trace,
        holder: &Holder,
        wrappers: usize,
    ) -> Option<usize> {
        let within = || maker_of(code, trace, holder).map_or(usize::MAX, |maker| maker.1);
        (self.blocks.contains(holder)).then(|| within().min(wrappers + 1))
    }

    pub fn warning(&self, code: &Code) -> Option<Warning> {
        let addresses = self.allocators.iter().map(|at| at.address().to_string());
        Some(Warning::new(
            &code.file(*self.allocators.first()?).name,
            format!(
                "it stores secrets and serves them, so their kinds of block from the allocators at {} \
                 are protected for every caller, and the {} functions that work on them run with the \
                 domain open; other options may bring other buffers, so trace it with those that you \
                 serve with",
                Vec::from_iter(addresses).join(", "),
                self.code.len()
            ),
        ))
    }

    /// `is_keyed` tells whether a rule protects a block.
    pub fn find_code(&mut self, code: &Code, trace: &Trace, is_keyed: impl Fn(&Holder) -> bool) {
        if self.blocks.is_empty() {
            return;
        }
        let keyed =
            (trace.workload.touches.iter()).filter(|(one, _)| is_block(one) && is_keyed(one));
        let touches = keyed.flat_map(|(_, all)| all).map(|one| trace.touch(one));
        self.touches = touches.filter(|touch| !touch.is_empty()).collect();
        let is_own_work = |at: &Place| {
            (code.call_at(*at)).is_none_or(|call| !matches!(call.callee, Callee::Library(_)))
        };
        let accesses = self.touches.iter().map(|touch| touch[0]);
        let accesses = HashSet::from_iter(accesses.filter(is_own_work));
        // All of a program lies below `main`, so that has gates on its calls instead.
        let main = code.main();
        let callers = |entry: Place| {
            let calls = code.callers(entry).iter();
            let local = calls.filter(|&&at| local_callee(code, at).is_some());
            let owners = local.filter_map(|&at| code.owner(at));
            owners
                .filter(|&owner| Some(owner) != main)
                .collect::<Vec<_>>()
        };
        let mut direct = sharing_variables(code, &accesses);
        direct.retain(|&entry| Some(entry) != main);
        self.users = closure(direct, callers);
        let callees = |entry| {
            let sites = code.sites(entry);
            sites
                .filter_map(|(at, _)| local_callee(code, at))
                .collect::<Vec<_>>()
        };
        self.code = closure(self.users.clone(), callees).into_iter().collect();
        let targets = |from_inside: bool| -> HashSet<Place> {
            let is_inside = |at| code.owner(at).is_some_and(|one| self.code.contains(&one));
            let calls = trace
                .targets
                .iter()
                .filter(|(at, _)| is_inside(**at) == from_inside);
            calls.flat_map(|(_, targets)| targets).copied().collect()
        };
        self.helpers = &targets(true) - &targets(false);
        self.helpers.retain(|&entry| code.is_pure_function(entry));
    }

    /// The return address of each allocation that its function fills through a loaded pointer, as
    /// when a buffer is outgrown.
    pub fn copies(&self, code: &Code) -> BTreeSet<Place> {
        let mut found = BTreeSet::new();
        for &entry in &self.users {
            let named = |names| {
                code.sites(entry)
                    .filter(move |site| calls_one_of(code, site.0, names))
            };
            let copies = named("memcpy memmove mempcpy").filter(|(_, c)| c.arguments[1].loaded);
            let filled = Vec::from_iter(copies.flat_map(|(_, call)| call.arguments[0].sources()));
            let made = named("malloc calloc").filter(|(at, _)| filled.contains(&at.address().0));
            found.extend(
                made.map(|(at, call)| {
                    Place::new(at.member(), at.address() + call.branch.len.into())
                }),
            );
        }
        found
    }
}

/// The functions of some accesses, and those that follow pointers from the same variables: a table
/// that is rehashed, or a list that is swept, only after a workload has ended.
fn sharing_variables(code: &Code, accesses: &HashSet<Place>) -> BTreeSet<Place> {
    let mut functions = BTreeSet::from_iter(accesses.iter().filter_map(|&at| code.owner(at)));
    let origins = functions.iter().flat_map(|&entry| code.origins(entry));
    let reached = origins.filter(|(access, _)| accesses.contains(access));
    let variables: HashSet<Place> = reached.map(|(_, variable)| variable).collect();
    let files: HashSet<usize> = variables.iter().map(|at| at.member()).collect();
    let shares = |entry: &Place| {
        files.contains(&entry.member())
            && (code.origins(*entry).iter()).any(|(_, variable)| variables.contains(variable))
    };
    functions.extend(code.routines.keys().copied().filter(shares));
    functions
}
