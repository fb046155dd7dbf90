//! Sends each way into the original code on to its copy, by a jump over its first five bytes.
//!
//! No other place at which control can arrive may lie under that jump. Where there is no room, the
//! original runs on unchecked, and so all that it leads to becomes such a place.

use std::collections::{BTreeSet, HashSet};

use anyhow::Result;
use harden_cfg::{Block, Evidence, Exit, Function, Target};
use harden_elf::{Editor, Vaddr, abi};

use super::Source;
use crate::copy::link::Linked;
use crate::copy::unwind::landing_pads;
use crate::domain::stubs::{ENDBR64, relative};
use crate::mover::has_computed_jump;
use crate::record::Record;

const JUMP: u8 = 0xe9;
const JUMP_LEN: u64 = 5;

struct Search<'a> {
    source: &'a Source<'a>,
    arrivals: BTreeSet<Vaddr>,
    /// The blocks whose original may run.
    running: HashSet<Vaddr>,
    /// Functions with a jump that may lead to any of their instructions.
    scattering: HashSet<Vaddr>,
}

/// Direct calls and jumps lead here, whether or not they are among a block's successors.
fn targets_of(source: &Source, block: &Block) -> Vec<Vaddr> {
    let called = source
        .cfg
        .branch_at(block.last())
        .and_then(|branch| match branch.target {
            Target::Direct(target) => Some(target),
            _ => None,
        });
    source.cfg.successors(block).chain(called).collect()
}

/// The places that pointers, the loader or code without a copy may lead to.
fn roots(source: &Source) -> BTreeSet<Vaddr> {
    let Source { image, cfg, .. } = *source;
    let pads = HashSet::<Vaddr>::from_iter(landing_pads(image));
    let (copied, others): (Vec<_>, Vec<_>) = cfg
        .jump_tables()
        .iter()
        .partition(|t| source.tables.has_copy(t));
    let cases = HashSet::<&Vaddr>::from_iter(copied.into_iter().flat_map(|table| &table.targets));
    let mut roots = BTreeSet::from_iter(others.into_iter().flat_map(|table| table.targets.clone()));
    roots.extend(cfg.address_loads().iter().map(|load| load.target));
    let stored = image
        .relocations()
        .iter()
        .filter(|r| r.kind == abi::R_X86_64_RELATIVE);
    roots.extend(stored.map(|r| Vaddr(r.addend as u64)));
    for function in cfg.functions() {
        let has_goto = function
            .blocks
            .iter()
            .any(|block| block.exit == Exit::Indirect);
        let is_case =
            |at: &Vaddr| cases.contains(at) && (!has_goto || image.is_position_independent());
        roots.extend(function.callable.then_some(function.entry));
        for block in &function.blocks {
            let at = block.start;
            roots.extend(
                (block.entered_indirectly && !pads.contains(&at) && !is_case(&at)).then_some(at),
            );
            let is_copied = source.copied.contains(&at);
            let targets = targets_of(source, block).into_iter();
            roots.extend(targets.filter(|target| !is_copied || !source.copied.contains(target)));
        }
    }
    roots.retain(|&at| cfg.block_containing(at).is_some());
    roots
}

impl Search<'_> {
    /// Where the jump for a place can stand.
    fn site(&self, at: Vaddr) -> Option<Vaddr> {
        let Source { image, cfg, .. } = *self.source;
        let function = cfg.function_containing(at)?;
        let site = at
            + if image.read(at, ENDBR64.len()) == Some(&ENDBR64) {
                ENDBR64.len() as u64
            } else {
                0
            };
        let end = site + JUMP_LEN;
        // What is known only from a pointer may be data.
        let is_code =
            function.evidence > Evidence::Pointer || cfg.unwind().range_covering(at).is_some();
        let is_spare = |byte: u64| {
            let byte = Vaddr(byte);
            cfg.is_padding(byte) || function.block_containing(byte).is_some()
        };
        let is_alone = match self.scattering.contains(&function.entry) {
            true => {
                at == function.entry && function.blocks.get(1).is_none_or(|next| next.start >= end)
            }
            false => true,
        };
        (self.source.copied.contains(&at)
            && is_code
            && is_alone
            && self.arrivals.range(at + 1..end).next().is_none()
            && (site.0..end.0).all(is_spare))
        .then_some(site)
    }

    fn run_original(&mut self, function: &Function, block: &Block, is_first: bool) -> Vec<Vaddr> {
        let mut next = targets_of(self.source, block);
        // Its calls may throw, and its tables lead to the original cases.
        let indirect = function
            .blocks
            .iter()
            .filter(|other| other.entered_indirectly);
        next.extend(
            indirect
                .take(if is_first { usize::MAX } else { 0 })
                .map(|other| other.start),
        );
        next.retain(|&at| self.arrivals.insert(at));
        next
    }

    /// Returns the functions that have a block whose original may run.
    fn settle(&mut self) -> BTreeSet<Vaddr> {
        let cfg = self.source.cfg;
        let mut functions = BTreeSet::new();
        let mut waiting = Vec::from_iter(self.arrivals.iter().copied());
        while let Some(at) = waiting.pop() {
            let Some(function) = cfg.function_containing(at) else {
                continue;
            };
            let Some(block) = function
                .block_containing(at)
                .filter(|_| self.site(at).is_none())
            else {
                continue;
            };
            if !self.running.insert(block.start) {
                continue;
            }
            for added in self.run_original(function, block, functions.insert(function.entry)) {
                let covering = Vaddr(added.0.saturating_sub(JUMP_LEN + ENDBR64.len() as u64));
                waiting.extend(self.arrivals.range(covering..=added));
            }
        }
        functions
    }
}

/// Whether an original that runs could touch the heap there.
fn accesses_memory(source: &Source, block: &Block) -> bool {
    let mut factory = iced_x86::InstructionInfoFactory::new();
    let steps = super::steps::of_block(source, block, &mut factory);
    steps.iter().any(|step| !step.accesses.is_empty())
}

/// Returns the functions of which some part may still run unchecked.
pub fn patch(
    editor: &mut Editor,
    source: &Source,
    linked: &Linked,
    stock_end: Vaddr,
    record: &mut Record,
) -> Result<Vec<Vaddr>> {
    let Source { image, cfg, .. } = *source;
    let mut search = Search {
        source,
        arrivals: roots(source),
        running: HashSet::new(),
        scattering: HashSet::new(),
    };
    for function in cfg
        .functions()
        .iter()
        .filter(|f| has_computed_jump(image, cfg, f))
    {
        // Its cold parts may have cases too.
        let next = function
            .blocks
            .iter()
            .flat_map(|block| cfg.successors(block));
        let parts = next
            .filter_map(|at| cfg.function_containing(at))
            .filter(|part| !part.callable);
        for part in parts.chain([function]) {
            search.scattering.insert(part.entry);
            search
                .arrivals
                .extend(part.blocks.iter().map(|block| block.start));
        }
    }
    let mut unchecked = search.settle();
    for &at in &search.arrivals {
        if let Some(site) = search.site(at) {
            record.entrance(
                site,
                image.read(site, JUMP_LEN as usize).unwrap_or_default(),
            );
            editor.patch(site, &relative(site, &[JUMP], linked.entries[&at])?)?;
        }
    }
    unchecked.retain(|&entry| {
        let mut blocks = cfg
            .function_at(entry)
            .into_iter()
            .flat_map(|function| &function.blocks);
        entry < stock_end
            && blocks.any(|b| search.running.contains(&b.start) && accesses_memory(source, b))
    });
    Ok(unchecked.into_iter().collect())
}
