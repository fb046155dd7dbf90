//! Sends each way into the original code on to its copy, by a jump over its first five bytes.
//!
//! No other place at which control can arrive may lie under that jump. Where there is no room, the
//! original runs on, and so all that it leads to becomes such a place.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::Result;
use harden_cfg::{Block, Evidence, Exit, Function, Target};
use harden_elf::{Editor, Vaddr, abi};

use super::link::Linked;
use super::originals::{Obstacle, Originals};
use super::unwind::landing_pads;
use crate::domain::stubs::{ENDBR64, relative};
use crate::mover::{JUMP, JUMP_LEN, has_computed_jump};
use crate::record::Record;

/// The original code that may still run.
#[derive(Default)]
pub struct Remains {
    /// By entry, each with the first obstacle that was met in it.
    pub functions: BTreeMap<Vaddr, Obstacle>,
    pub blocks: HashSet<Vaddr>,
}

struct Search<'a> {
    originals: &'a Originals<'a>,
    arrivals: BTreeSet<Vaddr>,
    /// Functions with a jump that may lead to any of their instructions.
    scattering: HashSet<Vaddr>,
}

/// Direct calls and jumps lead here, whether or not they are among a block's successors.
fn targets_of(originals: &Originals, block: &Block) -> Vec<Vaddr> {
    let called = originals
        .cfg
        .branch_at(block.last())
        .and_then(|branch| match branch.target {
            Target::Direct(target) => Some(target),
            _ => None,
        });
    originals.cfg.successors(block).chain(called).collect()
}

/// The places that pointers, the loader or code without a copy may lead to.
fn roots(originals: &Originals) -> BTreeSet<Vaddr> {
    let Originals { image, cfg, .. } = *originals;
    let pads = HashSet::<Vaddr>::from_iter(landing_pads(image));
    let (copied, others): (Vec<_>, Vec<_>) = cfg
        .jump_tables()
        .iter()
        .partition(|t| originals.tables.has_copy(t));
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
            let is_copied = originals.copied.contains(&at);
            let targets = targets_of(originals, block).into_iter();
            roots.extend(targets.filter(|target| !is_copied || !originals.copied.contains(target)));
        }
    }
    roots.retain(|&at| cfg.block_containing(at).is_some());
    roots
}

impl Search<'_> {
    /// Where the jump for a place can stand.
    fn site(&self, function: &Function, at: Vaddr) -> Result<Vaddr, Obstacle> {
        let Originals { image, cfg, .. } = *self.originals;
        let is_marked = image.read(at, ENDBR64.len()) == Some(&ENDBR64);
        let site = at + if is_marked { ENDBR64.len() as u64 } else { 0 };
        let end = site + JUMP_LEN;
        if function.evidence == Evidence::Pointer && cfg.unwind().range_covering(at).is_none() {
            return Err(Obstacle::MayBeData);
        }
        let is_in_first_block =
            at == function.entry && function.blocks.get(1).is_none_or(|next| next.start >= end);
        if self.scattering.contains(&function.entry) && !is_in_first_block {
            return Err(Obstacle::ComputedJump);
        }
        let is_spare = |byte: u64| {
            let byte = Vaddr(byte);
            cfg.is_padding(byte) || function.block_containing(byte).is_some()
        };
        let has_room = self.originals.copied.contains(&at)
            && self.arrivals.range(at + 1..end).next().is_none()
            && (site.0..end.0).all(is_spare);
        has_room.then_some(site).ok_or(Obstacle::NoRoom)
    }

    fn run_original(&mut self, function: &Function, block: &Block, is_first: bool) -> Vec<Vaddr> {
        let mut next = targets_of(self.originals, block);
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

    fn settle(&mut self) -> Remains {
        let cfg = self.originals.cfg;
        let mut remains = Remains::default();
        let mut waiting = Vec::from_iter(self.arrivals.iter().copied());
        while let Some(at) = waiting.pop() {
            let Some(function) = cfg.function_containing(at) else {
                continue;
            };
            let (Some(block), Err(obstacle)) =
                (function.block_containing(at), self.site(function, at))
            else {
                continue;
            };
            if !remains.blocks.insert(block.start) {
                continue;
            }
            let is_first = !remains.functions.contains_key(&function.entry);
            remains.functions.entry(function.entry).or_insert(obstacle);
            for added in self.run_original(function, block, is_first) {
                let covering = Vaddr(added.0.saturating_sub(JUMP_LEN + ENDBR64.len() as u64));
                waiting.extend(self.arrivals.range(covering..=added));
            }
        }
        remains
    }
}

pub fn patch(
    editor: &mut Editor,
    originals: &Originals,
    linked: &Linked,
    record: &mut Record,
) -> Result<Remains> {
    let Originals { image, cfg, .. } = *originals;
    let mut search = Search {
        originals,
        arrivals: roots(originals),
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
    let remains = search.settle();
    for &at in &search.arrivals {
        let function = cfg.function_containing(at);
        if let Some(Ok(site)) = function.map(|function| search.site(function, at)) {
            record.entrance(
                site,
                image.read(site, JUMP_LEN as usize).unwrap_or_default(),
            );
            editor.patch(site, &relative(site, &[JUMP], linked.entries[&at])?)?;
        }
    }
    Ok(remains)
}
