//! Finds the bounds of secret variables, and everything that must follow when they move.
//!
//! `walk` turns all code into a graph of how constant addresses are used, `reach` follows each
//! through it, `bounds` groups the bytes, and `doubts` refuses. `docs/variables.md` has the rules.

mod aliases;
mod bounds;
mod calls;
mod claims;
mod doubts;
mod graph;
mod layout;
mod operands;
mod reach;
mod state;
mod step;
mod touches;
mod value;
mod walk;

use std::collections::BTreeMap;
use std::ops::Range;

use harden_cfg::Cfg;
use harden_elf::{Image, Vaddr, printable};

use crate::sets::overlap;
use bounds::Bounds;
use claims::Claim;
use doubts::Candidate;
use graph::Graph;
use layout::{Layout, Span, THREAD};

/// What a trace saw of one file. The flag says that bytes count from the start of `PT_TLS`.
pub struct Evidence {
    pub secret: Vec<(bool, Range<u64>)>,
    /// The instruction, or the call into the C library, and the bytes that it touched, secret or not.
    pub touches: Vec<(Vaddr, bool, Range<u64>)>,
}

/// A displacement or an immediate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub instruction: Vaddr,
    pub offset: u8,
    pub size: u8,
}

impl Field {
    pub fn at(self) -> Vaddr {
        self.instruction + self.offset.into()
    }
}

/// One variable, or several neighbours that cannot be told apart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Moved {
    pub thread_local: bool,
    pub bytes: Range<u64>,
    /// Every instruction that accesses it or takes its address, sorted.
    pub references: Vec<Vaddr>,
    /// The parts of those that change. One that reads the address from the GOT has none.
    pub fields: Vec<Field>,
    /// The words of data that point into it, sorted. Slots of the GOT are among them.
    pub pointers: Vec<Vaddr>,
    /// As the file has it, so not yet `printable`.
    pub name: Option<String>,
    /// Its new pages are masked, and not only keyed.
    pub is_masked: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Variables {
    pub moved: Vec<Moved>,
    /// Secret bytes that stay where they are, with the cause and the fix.
    pub refused: Vec<(bool, Range<u64>, String)>,
}

fn span(thread_local: bool, bytes: &Range<u64>) -> Span {
    let place = |at: u64| at.min(u32::MAX.into()) as i64 + if thread_local { THREAD } else { 0 };
    place(bytes.start)..place(bytes.end)
}

fn range(span: &Span) -> (bool, Range<u64>) {
    let start = if span.start >= THREAD { THREAD } else { 0 };
    (
        start != 0,
        (span.start - start) as u64..(span.end - start) as u64,
    )
}

pub fn plan(image: &Image, cfg: &Cfg, evidence: &Evidence) -> Variables {
    if evidence.secret.is_empty() {
        return Variables::default();
    }
    let layout = Layout::read(image, cfg);
    let graph = walk::survey(&layout, cfg, evidence.secret.iter().any(|own| own.0));
    choose(&layout, cfg, &graph, evidence)
}

fn choose(layout: &Layout, cfg: &Cfg, graph: &Graph, evidence: &Evidence) -> Variables {
    let mut result = Variables::default();
    let mut refuse = |bytes: &Span, why| {
        let (thread_local, bytes) = range(bytes);
        result.refused.push((thread_local, bytes, why));
    };
    let mut secret = bounds::unite(
        evidence
            .secret
            .iter()
            .map(|own| span(own.0, &own.1))
            .collect(),
    );
    secret.retain(|bytes| {
        let fits = layout
            .room(bytes.start)
            .is_some_and(|room| bytes.end <= room.end);
        if !fits {
            refuse(bytes, doubts::outside(layout, bytes));
        }
        fits
    });
    let mut touches: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (at, thread_local, bytes) in evidence.touches.iter().filter(|own| !own.2.is_empty()) {
        touches
            .entry(*at)
            .or_default()
            .push(span(*thread_local, bytes));
    }

    let mut rooms: Vec<_> = secret
        .iter()
        .filter_map(|own| layout.room(own.start).cloned())
        .collect();
    rooms.dedup();
    let mut bounds = Bounds::find(layout, graph, &rooms);
    let seen = [touches::together(layout, &bounds, &touches), secret.clone()].concat();
    for bytes in bounds.variables(&touches, seen) {
        if !secret.iter().any(|own| overlap(own, &bytes)) {
            continue;
        }
        let claims: Vec<_> = (bounds.claims.iter())
            .filter(|own| overlap(&own.bytes, &bytes))
            .collect();
        let candidate = Candidate {
            layout,
            cfg,
            graph,
            bytes: &bytes,
            secret: &secret,
            claims: &claims,
        };
        let name = name(layout, &secret, &bytes);
        match (candidate.doubt(), name) {
            (Some(why), Some(name)) => refuse(&bytes, format!("{}: {why}", printable(name))),
            (Some(why), None) => refuse(&bytes, why),
            (None, name) => result.moved.push(describe(graph, &bytes, &claims, name)),
        }
    }
    result
}

fn name<'a>(layout: &Layout<'a>, secret: &[Span], bytes: &Span) -> Option<&'a str> {
    let mut inside = secret.iter().filter(|own| overlap(own, bytes));
    inside.find_map(|own| Some(layout.symbol_at(own.start)?.1))
}

fn describe(graph: &Graph, bytes: &Span, claims: &[&Claim], name: Option<&str>) -> Moved {
    let fields: Vec<_> = claims.iter().filter_map(|own| own.origin.field).collect();
    let words = claims.iter().filter(|own| own.origin.field.is_none());
    let pointers: Vec<_> = words.map(|own| Vaddr(own.place.into())).collect();
    let readers = pointers
        .iter()
        .filter_map(|at| graph.slot_readers.get(&(at.0 as i64)));
    let mut references: Vec<_> = readers.flatten().copied().collect();
    references.extend(fields.iter().map(|field| field.instruction));
    references.sort_unstable();
    references.dedup();
    let (thread_local, bytes) = range(bytes);
    Moved {
        thread_local,
        bytes,
        references,
        fields,
        pointers,
        name: name.map(str::to_owned),
        is_masked: false,
    }
}
