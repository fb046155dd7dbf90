//! Adds a copy of every function that checks its accesses against the keyed heap.
//!
//! A copy keeps the registers and the frame of its original at every block, so either may lead into
//! the other. For each function the pass decodes its `steps`, `choose`s the checks that it needs, and
//! `write`s it. Then it links the copies, and sends the ways into the original code to them by their
//! `entrances`.

mod choose;
mod emit;
mod entrances;
mod loops;
mod steps;
mod tables;
mod write;

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use harden_analysis::plan::keyed::Scope;
use harden_analysis::shown;
use harden_cfg::{Callee, Cfg, Flow, Function, Target};
use harden_elf::{Access, Editor, Image, PAGE_SIZE, Vaddr, abi};
use harden_runtime::builds::{self, Part};
use harden_runtime::keyed;

use crate::copy::link::{self, Linked};
use crate::copy::unwind;
use crate::record::Record;
use tables::Tables;
use write::Written;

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
    /// The starts of the blocks that get a copy.
    copied: HashSet<Vaddr>,
    /// Those among them that another function leads to.
    entered: HashSet<Vaddr>,
    /// The slots that hold the address of a symbol, which is not in the heap.
    symbol_slots: HashSet<Vaddr>,
    tables: Tables,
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
    let symbols = image.dynamic_symbols();
    let names: HashMap<Vaddr, &str> = (image.relocations().iter())
        .filter_map(|r| Some((r.at, symbols.get(r.symbol)?.name.as_str())))
        .filter(|(_, name)| !name.is_empty())
        .collect();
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
    fn new(
        image: &'a Image,
        cfg: &'a Cfg,
        functions: &[&Function],
        stock_end: Vaddr,
        scope: Scope,
    ) -> Self {
        let blocks = functions.iter().flat_map(|function| &function.blocks);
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
            copied: blocks.map(|block| block.start).collect(),
            entered,
            symbol_slots: slots.map(|r| r.at).collect(),
            tables: Tables::default(),
        }
    }
}

/// The `struct checked_image` of `runtime/keyed/origins.c`.
fn add_map(editor: &mut Editor, copies: &[Written], linked: &Linked) -> Result<()> {
    let mut words = vec![linked.base.0, linked.bytes.len() as u64, 0];
    for (copy, start) in copies.iter().zip(&linked.starts) {
        for &(offset, original) in &copy.listed {
            words.extend([start.0 + offset as u64, original.0]);
        }
    }
    words[2] = (words.len() as u64 - 3) / 2;
    let words = words
        .into_iter()
        .map(|word| u32::try_from(word).map(u32::to_le_bytes));
    let bytes = words.collect::<Result<Vec<_>, _>>();
    let bytes = bytes
        .context("it reaches beyond 4 GB; --exclude it")?
        .concat();
    let at = editor.add_section(".harden.checks.map", Access::Read, bytes.len() as u64, 4)?;
    editor.patch(at, &bytes)?;
    Ok(editor.add_version_note(&keyed::note(at.0))?)
}

fn describe(editor: &mut Editor, image: &Image, copies: &[Written], linked: &Linked) -> Result<()> {
    let described = copies.iter().zip(&linked.starts).map(|(copy, &start)| {
        let at = |offset: usize| start + offset as u64;
        unwind::Copy {
            code: start..at(copy.body_len),
            origins: copy
                .frames
                .iter()
                .map(|frame| (at(frame.0), frame.1))
                .collect(),
            lowered: BTreeMap::from_iter(
                copy.frames
                    .iter()
                    .filter(|f| f.2 != 0)
                    .map(|f| (at(f.0), f.2)),
            ),
        }
    });
    let copy_of = |pad| linked.entries.get(&pad).copied();
    unwind::describe(editor, image, &Vec::from_iter(described), &copy_of, |row| {
        Some(row.clone())
    })
}

/// Code from `stock_end` on is harden's own, and gets no copy.
pub(crate) fn add(image: &Image, stock_end: Vaddr, scope: Scope) -> Result<(Vec<u8>, Summary)> {
    let pass = || -> Result<(Vec<u8>, Summary)> {
        let cfg = Cfg::recover(image)?;
        let in_code = |r: &harden_elf::Relocation| cfg.block_containing(r.at).is_some();
        ensure!(
            !image.relocations().iter().any(in_code),
            "the loader changes its code, so that cannot be copied; --exclude it"
        );
        let mut summary = Summary::default();
        let stock = cfg
            .functions()
            .iter()
            .filter(|function| function.entry < stock_end);
        let stock = stock.filter(|function| cfg.plt_entry_at(function.entry).is_none());
        let (functions, left): (Vec<_>, Vec<_>) =
            stock.partition(|f| write::can_copy(image, &cfg, f));
        let mut editor = Editor::new(image)?;
        rename_imports(&mut editor, image)?;
        let flags = image.dynamic(abi::DT_FLAGS_1).unwrap_or(0) | u64::from(abi::DF_1_NODELETE);
        editor.set_dynamic(abi::DT_FLAGS_1, flags)?;

        let mut source = Source::new(image, &cfg, &functions, stock_end, scope);
        source.tables = Tables::reserve(&mut editor, &source)?;
        let copy = |function: &&Function| {
            write::function(&source, function, &mut summary).with_context(|| {
                format!(
                    "the function at {} cannot be checked; --exclude the file",
                    function.entry
                )
            })
        };
        let (code, copies): (Vec<_>, Vec<_>) = functions
            .iter()
            .map(copy)
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .unzip();
        if code.is_empty() {
            summary.unchecked = left.iter().map(|function| function.entry).collect();
            return Ok((editor.finish()?, summary));
        }
        let size = link::size(&code);
        let start = editor.add_section(".harden.checks", Access::Execute, size, PAGE_SIZE)?;
        let linked = link::link(&code, start)?;
        editor.patch(start, &linked.bytes)?;
        source.tables.fill(&mut editor, &linked)?;
        add_map(&mut editor, &copies, &linked)?;
        describe(&mut editor, image, &copies, &linked)?;

        let mut record = Record::default();
        record.copies(start..start + size);
        summary.unchecked =
            entrances::patch(&mut editor, &source, &linked, stock_end, &mut record)?;
        record.write(image, &mut editor)?;
        summary.functions = functions.len();
        Ok((editor.finish()?, summary))
    };
    pass().with_context(|| shown(image.path()))
}
