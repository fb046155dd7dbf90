//! The passes that move or copy instructions. Each reads the file as the one before it left it.

use std::collections::BTreeMap;

use anyhow::Result;
use harden_analysis::plan::Run;
use harden_analysis::plan::keyed::Scope;
use harden_elf::{Editor, Image, Vaddr};

use super::{Output, end_of, own, runs, sandbox};
use crate::gadgets::remove_gadgets_except;
use crate::{checks, mask};

/// What a file needs of these passes.
#[derive(Default)]
pub struct Moves<'a> {
    pub links: Vaddr,
    pub runs: &'a [Run],
    pub falls_back: bool,
    /// Those that may lead out of the sandbox, in order.
    pub branches: &'a [Vaddr],
    /// Functions, each with the word for its gate.
    pub entries: BTreeMap<Vaddr, u32>,
    pub stubs: mask::Stubs,
    pub mask: Option<mask::Request<'a>>,
    /// The keyed heap against which its accesses are checked.
    pub checks: Option<Scope>,
}

/// `editor` has the edits of `original` that move nothing.
pub fn finish(
    editor: Editor,
    original: &Image,
    moves: &Moves,
    name: Option<&str>,
) -> Result<Output> {
    let parse = |bytes| Image::parse(original.path(), bytes);
    let mut output = Output::new(name, Vec::new());
    let mut clean = |image: &Image, gates: &[Vaddr]| {
        let clean = remove_gadgets_except(image, gates)?;
        output.fixes.extend(clean.fixes);
        anyhow::Ok(clean.bytes)
    };
    let mut edited = parse(editor.finish()?)?;
    let mut to_mask = None;
    if let Some(request) = &moves.mask {
        // Copies refer to data where the removal of sequences leaves it.
        edited = parse(clean(&edited, &[])?)?;
        to_mask = Some((request, edited.clone()));
    }
    if !moves.entries.is_empty() {
        let is_masked = to_mask.is_some();
        edited = parse(own::add_to_entries(
            &edited,
            &moves.entries,
            moves.links,
            is_masked,
        )?)?;
    }
    if !moves.branches.is_empty() {
        let (bytes, ungated) = sandbox::gate_branches(&edited, moves.branches, moves.links)?;
        (edited, output.ungated) = (parse(bytes)?, ungated);
    }
    let mut gates = Vec::new();
    if !moves.runs.is_empty() {
        let (bytes, added) = runs::add(&edited, moves.runs, moves.links, moves.falls_back)?;
        (edited, gates) = (parse(bytes)?, added);
    }
    let mut bytes = clean(&edited, &gates)?;
    if let Some((request, gated)) = to_mask {
        let (masked, summary) = mask::add(&parse(bytes)?, &gated, &moves.stubs, request)?;
        (bytes, output.mask) = (clean(&parse(masked)?, &gates)?, Some(summary));
    }
    if let Some(scope) = moves.checks {
        let (checked, summary) = checks::add(&parse(bytes)?, end_of(original), scope)?;
        (bytes, output.checks) = (clean(&parse(checked)?, &gates)?, Some(summary));
    }
    Ok(Output { bytes, ..output })
}
