//! Turns the decisions about calls and functions into gates that the rewriter can make.

use std::collections::BTreeMap;

use harden_cfg::{Branch, StackArguments};
use harden_runtime::MANY_ARGUMENT_BYTES;
use harden_runtime::tables::{OwnCall, OwnKind};

use super::closing::{Closing, stack_bytes, unknown_arguments};
use super::code::Code;
use super::code::libc::Work;
use super::opening::{Opening, Why};
use super::pointers::Pointers;
use super::secrets::Secrets;
use crate::profile::Place;

pub struct OwnGate {
    /// The call, or the function's entry.
    pub at: Place,
    pub branch: Option<Branch>,
    pub call: OwnCall,
    pub why: Why,
    /// What a call leads to, if that has a name.
    pub callee: Option<String>,
}

fn on_entry(code: &Code, entry: Place, why: Why) -> OwnGate {
    let file = code.file(entry);
    let mut tail_calls = code.calls(entry).iter();
    let passes_on = tail_calls.any(|call| stack_bytes(code, call) > 0 && call.stacked.is_none());
    let stack_argument_bytes = match file.cfg.stack_arguments(&file.image, entry.address()) {
        StackArguments::Bytes(bytes) if !passes_on => bytes,
        _ => MANY_ARGUMENT_BYTES,
    };
    OwnGate {
        at: entry,
        branch: None,
        call: OwnCall {
            kind: OwnKind::Opens,
            checked: 0,
            keeps_vectors: code.returns_vectors(entry),
            passes_vectors: false,
            stack_argument_bytes,
        },
        why,
        callee: None,
    }
}

/// With `guards_system_calls`, pointers to secrets lie in memory, so any unknown one may be such.
pub fn plan(
    code: &Code,
    pointers: &Pointers,
    secrets: &Secrets,
    (opening, closing): (&Opening, &Closing),
    guards_system_calls: bool,
) -> Vec<OwnGate> {
    // Where several would stand on one call, the later one does.
    let mut calls: BTreeMap<Place, (OwnKind, u8, Why)> = BTreeMap::new();
    for &entry in code.routines.keys().filter(|_| guards_system_calls) {
        for (at, call) in code.sites(entry) {
            let unknown = unknown_arguments(pointers, entry, call);
            // The table of the C library's functions lacks the rarer system calls.
            let may_be_system = code.work(call) == Some(Work::System)
                || (code.work(call) == Some(Work::Other)
                    && secrets.shared_pools.users.contains(&at));
            if may_be_system && unknown != 0 && code.can_gate(at, call) {
                calls.insert(at, (OwnKind::Checks, unknown, Why::Inferred));
            }
        }
    }
    for (&at, &checked) in &closing.calls {
        calls.insert(at, (OwnKind::Closes, checked, Why::Inferred));
    }
    for (at, why) in opening.gated_calls() {
        calls.insert(at, (OwnKind::Opens, 0, why));
    }
    for (&at, &size) in &secrets.pools {
        calls.insert(at, (OwnKind::Pool, 1 << size, Why::Traced));
    }
    let on_calls = calls.into_iter().filter_map(|(at, (kind, checked, why))| {
        let call = code.call_at(at)?;
        Some(OwnGate {
            at,
            branch: Some(call.branch),
            call: OwnCall {
                kind,
                checked,
                keeps_vectors: code.needs_vectors_after(at, call),
                passes_vectors: kind == OwnKind::Closes && code.needs_vectors_during(at, call),
                stack_argument_bytes: stack_bytes(code, call),
            },
            why,
            callee: call.callee.name().map(str::to_owned),
        })
    });
    let entries = opening
        .entries
        .iter()
        .map(|(&entry, &why)| on_entry(code, entry, why));
    on_calls.chain(entries).collect()
}
