//! Adds a masked copy of every function to a file. `docs/masking.md` gives the design.
//!
//! The pass changes nothing that is there. For each function it decodes a `routine`, gives spare
//! registers to its `slots`, and writes its `versions`, in which `lower` replaces each instruction.
//! Then it `link`s the copies, and describes them to the runtime in a `map` and to unwinders.

mod access;
mod address;
mod alignment;
mod branches;
mod byte_loop;
mod calls;
mod context;
mod effort;
mod emitter;
mod facts;
mod flags;
mod forks;
mod forms;
mod general_forms;
mod helpers;
mod lower;
mod map;
mod masks;
mod narrow;
mod operands;
mod registers;
mod routine;
mod scratch;
mod shares;
mod slots;
mod source;
mod stack;
mod step;
mod strings;
mod unwind_rules;
mod versions;
mod wide_turn;

use anyhow::{Context, Result, anyhow, bail};
use harden_analysis::plan::Hints;
use harden_analysis::shown;
use harden_cfg::{Cfg, Function};
use harden_elf::{Access, Editor, Image, PAGE_SIZE, Vaddr, abi};
use harden_runtime::mask::Generator;

use crate::copy::{assembly, link, unwind};
use crate::domain::variables::Masked;
use assembly::Assembly;
use effort::Effort;
use emitter::{Emitter, Settings};
use routine::Routine;
use slots::Slots;
use source::Source;
pub(crate) use source::{Route, Stubs};
use versions::Versions;

pub(crate) struct Request<'a> {
    pub generator: Generator,
    pub variables: Masked,
    pub hints: &'a Hints,
}

#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub functions: usize,
    pub instructions: usize,
    pub code_bytes: u64,
    /// Those that the runtime must carry out, or stop at, if their operand is masked.
    pub unmasked: Vec<(Vaddr, String)>,
}

fn translate(
    source: &Source,
    function: &Function,
    settings: &Settings,
    hints: &Hints,
    summary: &mut Summary,
) -> Result<Assembly> {
    let mut routine = Routine::new(source, function);
    let slots = Slots::assign(source, function, &mut routine, settings.generator);
    let first = Effort::of(hints, function, &routine);
    let mut efforts = std::iter::successors(Some(first), |effort| effort.lessened());
    let write = |effort| Versions::write(Emitter::new(source, settings, &routine, &slots), effort);
    let Some(versions) = efforts.find_map(write) else {
        bail!(
            "the function at {} leaves no register for masking; harden the file without --mask",
            function.entry
        );
    };
    for step in versions.unmasked.iter().map(|&index| &routine.steps[index]) {
        let (at, listing) = (step.at(), step.instruction.to_string());
        if hints.secret.contains(&at) {
            bail!(
                "`{listing}` at {at} handles secrets, and cannot be masked; mark what it handles \
                 with --public, or harden the file without --mask"
            );
        }
        summary.unmasked.push((at, listing));
    }
    summary.functions += 1;
    summary.instructions += routine.steps.len();
    Ok(versions.emitter.code)
}

/// The copies are made from `gated`, an earlier state of `image` in which no function starts with a
/// gate and no loop has one.
pub(crate) fn add(
    image: &Image,
    gated: &Image,
    stubs: &Stubs,
    request: &Request,
) -> Result<(Vec<u8>, Summary)> {
    let pass = || -> Result<(Vec<u8>, Summary)> {
        let mut editor = Editor::new(image)?;
        // The runtime finds a call's copy by its target, which a lazy slot would not hold yet.
        let flags = image.dynamic(abi::DT_FLAGS).unwrap_or(0) | u64::from(abi::DF_BIND_NOW);
        editor.set_dynamic(abi::DT_FLAGS, flags)?;
        let settings = Settings {
            generator: request.generator,
            links: editor.add_section(
                ".harden.mask.links",
                Access::ReadWrite,
                PAGE_SIZE,
                PAGE_SIZE,
            )?,
            variables: &request.variables.pages,
        };
        let cfg = Cfg::recover_with(gated, &stubs.gated)?;
        let source = Source::new(gated, &cfg, stubs, &unwind::landing_pads(gated));
        let mut summary = Summary::default();
        let copies: Vec<Assembly> = (source.functions())
            .map(|function| translate(&source, function, &settings, request.hints, &mut summary))
            .collect::<Result<_>>()?;

        summary.code_bytes = link::size(&copies);
        let start = editor.add_section(
            ".harden.mask",
            Access::Execute,
            summary.code_bytes,
            PAGE_SIZE,
        )?;
        let linked = link::link(&copies, start)?;
        editor.patch(start, &linked.bytes)?;
        map::add(&mut editor, &source, &settings, request, (&copies, &linked))?;
        unwind::describe(&mut editor, gated, (&copies, &linked), unwind_rules::masked)
            .map_err(|cause| anyhow!("{cause:#}; leave out --mask, or --exclude the file"))?;
        Ok((editor.finish()?, summary))
    };
    pass().with_context(|| shown(image.path()))
}
