//! Adds a copy of every function that checks its accesses against the keyed heap.
//!
//! For each function the pass decodes its `steps`, `choose`s the checks that it needs, and `write`s a
//! copy with them.

mod choose;
mod emit;
mod loops;
mod steps;
mod write;

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, anyhow};
use harden_analysis::plan::keyed::Scope;
use harden_analysis::shown;
use harden_cfg::{Block, Callee, Cfg, Flow, Target};
use harden_elf::{Access, Editor, Image, Vaddr, abi};
use harden_runtime::builds::{self, Part};
use harden_runtime::keyed;
use iced_x86::InstructionInfoFactory;

use crate::copy::link::Linked;
use crate::copy::originals::Originals;
use crate::copy::{Remains, install, slot_names};
use emit::Listed;

#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub functions: usize,
    /// Memory operands that may lie in the heap, and the checks that cover them.
    pub accesses: usize,
    pub checks: usize,
    pub hoisted: usize,
    /// The functions of which some part may still run unchecked.
    pub unchecked: Vec<Vaddr>,
    /// Gathers and masked moves, which have no one range.
    pub unchecked_instructions: usize,
}

/// The file that is copied.
struct Source<'a> {
    image: &'a Image,
    cfg: &'a Cfg,
    flow: Flow,
    scope: Scope,
    /// The blocks that another function leads to.
    entered: HashSet<Vaddr>,
    /// The slots that hold the address of a symbol, which is not in the heap.
    symbol_slots: HashSet<Vaddr>,
}

/// Makes a file import the runtime's stand-ins for the functions whose ranges it checks.
fn rename_imports(editor: &mut Editor, image: &Image) -> Result<()> {
    let runtime = Image::parse(image.path(), builds::library(&[Part::Keyed])?.to_vec())?;
    let exports = runtime.dynamic_symbols().iter().filter(|s| s.defined);
    let stand_ins: HashMap<&str, &str> = exports
        .filter_map(|s| {
            Some((
                s.name.strip_prefix(keyed::STAND_IN_PREFIX)?,
                s.name.as_str(),
            ))
        })
        .collect();
    // Other files would bind to a program's PLT entry by the name that it has here.
    let imports = image
        .dynamic_symbols()
        .iter()
        .filter(|s| !s.defined && s.value == Vaddr(0));
    for symbol in imports {
        if let Some(stand_in) = stand_ins.get(symbol.name.as_str()) {
            editor.rename_import(symbol.index, stand_in)?;
        }
    }
    Ok(())
}

fn flow_of(image: &Image, cfg: &Cfg, stock_end: Vaddr) -> Flow {
    let names = slot_names(image);
    let callee = |target| match (cfg.slot_of(target), target) {
        (Some(slot), _) => Callee::Import(names.get(&slot).map(|&name| name.to_owned())),
        (None, Target::Direct(entry)) => Callee::Local(entry),
        (None, _) => Callee::Unknown,
    };
    // A gate may call any function, and its callers count on no more than the ABI.
    let loaded = cfg.address_loads().iter().map(|load| load.target);
    let has_gates = cfg
        .functions()
        .last()
        .is_some_and(|last| last.entry >= stock_end);
    let all = cfg.functions().iter().filter(|f| has_gates && f.callable);
    let gated = Vec::from_iter(loaded.chain(all.map(|function| function.entry)));
    cfg.flow(image, &callee, &[], &gated)
}

impl<'a> Source<'a> {
    fn new(image: &'a Image, cfg: &'a Cfg, stock_end: Vaddr, scope: Scope) -> Self {
        let mut entered = HashSet::new();
        for function in cfg.functions() {
            let next = function
                .blocks
                .iter()
                .flat_map(|block| cfg.successors(block));
            entered.extend(next.filter(|&at| !function.contains(at)));
        }
        entered.extend(
            cfg.branches()
                .iter()
                .filter_map(|branch| match branch.target {
                    Target::Direct(target) if branch.kind == harden_cfg::BranchKind::Call => {
                        Some(target)
                    }
                    _ => None,
                }),
        );
        let slots = image.relocations().iter();
        let slots = slots.filter(|r| r.kind == abi::R_X86_64_GLOB_DAT);
        Self {
            image,
            cfg,
            scope,
            flow: flow_of(image, cfg, stock_end),
            entered,
            symbol_slots: slots.map(|r| r.at).collect(),
        }
    }

    /// The functions whose original may run where it could touch the heap.
    fn unchecked(&self, remains: &Remains, stock_end: Vaddr) -> Vec<Vaddr> {
        let mut factory = InstructionInfoFactory::new();
        let mut is_unchecked = |block: &Block| {
            remains.blocks.contains(&block.start)
                && (steps::of_block(self, block, &mut factory).iter())
                    .any(|step| !step.accesses.is_empty())
        };
        let stock = remains.functions.range(..stock_end);
        stock
            .filter_map(|(&entry, _)| self.cfg.function_at(entry))
            .filter(|function| function.blocks.iter().any(&mut is_unchecked))
            .map(|function| function.entry)
            .collect()
    }
}

/// The `struct checked_image` of `runtime/keyed/origins.c`.
fn add_map(editor: &mut Editor, listed: &[Listed], linked: &Linked) -> Result<()> {
    let mut words = vec![linked.base.0, linked.bytes.len() as u64, 0];
    for (list, start) in listed.iter().zip(&linked.starts) {
        for &(offset, original) in list {
            words.extend([start.0 + offset as u64, original.0]);
        }
    }
    words[2] = (words.len() as u64 - 3) / 2;
    let words = words
        .into_iter()
        .map(|word| u32::try_from(word).map(u32::to_le_bytes));
    let bytes = words.collect::<Result<Vec<_>, _>>();
    let bytes = bytes.context("it reaches beyond 4 GB")?.concat();
    let at = editor.add_section(".harden.checks.map", Access::Read, bytes.len() as u64, 4)?;
    editor.patch(at, &bytes)?;
    Ok(editor.add_version_note(&keyed::note(at.0))?)
}

fn add_copies(editor: &mut Editor, source: &Source, stock_end: Vaddr) -> Result<Summary> {
    let originals = Originals::choose(editor, source.image, source.cfg, stock_end)?;
    let mut summary = Summary {
        functions: originals.functions.len(),
        ..Summary::default()
    };
    let copies = (originals.functions.iter())
        .map(|function| write::function(source, &originals, function, &mut summary));
    let (code, listed): (Vec<_>, Vec<_>) = copies.collect::<Result<_>>()?;
    if code.is_empty() {
        summary.unchecked = originals.left.into_keys().collect();
        return Ok(summary);
    }
    let (linked, remains) = install(editor, &originals, &code, ".harden.checks")?;
    add_map(editor, &listed, &linked)?;
    summary.unchecked = source.unchecked(&remains, stock_end);
    Ok(summary)
}

/// Code from `stock_end` on is harden's own, and gets no copy.
pub(crate) fn add(image: &Image, stock_end: Vaddr, scope: Scope) -> Result<(Vec<u8>, Summary)> {
    let cfg = Cfg::recover(image)?;
    let mut editor = Editor::new(image)?;
    rename_imports(&mut editor, image)?;
    let flags = image.dynamic(abi::DT_FLAGS_1).unwrap_or(0) | u64::from(abi::DF_1_NODELETE);
    editor.set_dynamic(abi::DT_FLAGS_1, flags)?;
    let source = Source::new(image, &cfg, stock_end, scope);
    let summary = add_copies(&mut editor, &source, stock_end).map_err(|cause| {
        let file = shown(image.path());
        anyhow!("{file}: {cause:#}; leave out --keyed-heap, or --exclude the file")
    })?;
    Ok((editor.finish()?, summary))
}
