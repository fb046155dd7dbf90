//! Finds generated code that its program may copy elsewhere and run there, as V8 does with its
//! built-in functions. A jump out of such a block would miss its target in the copy.
//!
//! The block is large, has no unwind entries, is referred to only at its start, and refers to
//! nothing outside itself. No compiler's output looks like that.

use std::collections::HashSet;
use std::ops::Range;

use harden_elf::{Image, Vaddr, abi};

use crate::{Cfg, Function, Target};

const SMALLEST: u64 = 256 << 10;
/// Data among the code may decode as a wild branch.
const REFERENCES_FOR_EACH_STRAY: usize = 1000;

fn span(functions: &[Function]) -> Option<Range<Vaddr>> {
    let span = functions.first()?.entry..functions.last()?.end;
    (span.end - span.start >= SMALLEST).then_some(span)
}

/// Where each stands, and where it leads.
fn references(cfg: &Cfg) -> impl Iterator<Item = (Vaddr, Vaddr)> {
    let branches = cfg
        .branches
        .iter()
        .filter_map(|branch| match branch.target {
            Target::Direct(to) | Target::Slot(to) => Some((branch.at, to)),
            Target::Unknown => None,
        });
    branches.chain(cfg.address_loads.iter().map(|load| (load.at, load.target)))
}

fn ways_in(image: &Image, cfg: &Cfg, is_described: impl Fn(Vaddr) -> bool) -> HashSet<Vaddr> {
    let from_code = references(cfg).filter(|&(at, _)| is_described(at));
    let stored = image.relocations().iter();
    let stored = stored.filter(|relocation| relocation.kind == abi::R_X86_64_RELATIVE);
    let called = [abi::DT_INIT, abi::DT_FINI].map(|tag| image.dynamic(tag));
    (from_code.map(|(_, to)| to))
        .chain(stored.map(|relocation| Vaddr(relocation.addend as u64)))
        .chain(image.dynamic_symbols().iter().map(|symbol| symbol.value))
        .chain(called.into_iter().flatten().map(Vaddr))
        .chain([image.entry()])
        .collect()
}

pub(crate) fn find(image: &Image, cfg: &Cfg) -> Vec<Range<Vaddr>> {
    let is_described = |at| cfg.unwind.range_covering(at).is_some() || cfg.is_go_code(at);
    let runs = cfg.functions.split(|function| is_described(function.entry));
    let runs = Vec::from_iter(runs.filter(|run| span(run).is_some()));
    if runs.is_empty() {
        return Vec::new();
    }
    let ways_in = ways_in(image, cfg, is_described);
    let parts =
        (runs.iter()).flat_map(|run| run.chunk_by(|_, next| !ways_in.contains(&next.entry)));
    let blocks = Vec::from_iter(parts.filter_map(span));
    let mut counts = vec![(0, 0); blocks.len()];
    for (at, to) in references(cfg) {
        let index = blocks.partition_point(|block| block.end <= at);
        if let Some(block) = blocks.get(index).filter(|block| block.contains(&at)) {
            let (inner, stray) = &mut counts[index];
            *if block.contains(&to) { inner } else { stray } += 1;
        }
    }
    let is_closed = |(inner, stray): (usize, usize)| inner > stray * REFERENCES_FOR_EACH_STRAY;
    (blocks.into_iter().zip(counts))
        .filter_map(|(block, counts)| is_closed(counts).then_some(block))
        .collect()
}
