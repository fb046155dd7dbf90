//! Writes the `struct mask_image` of `runtime/mask/layout.h`, and its tables.

use anyhow::{Context, Result};
use harden_elf::{Access, Editor};

use super::Request;
use super::assembly::Assembly;
use super::emitter::Settings;
use super::link::Linked;
use super::source::{Route, Source};

const HEADER_WORDS: usize = 12;
const WORD: u64 = 4;

fn entries(source: &Source, linked: &Linked) -> Vec<[u64; 3]> {
    let functions = source.functions().filter(|function| function.callable);
    let stubs = (source.stubs.routes.iter()).filter_map(|(&stub, route)| match *route {
        Route::Function { entry, level } => Some((stub, entry, level)),
        _ => None,
    });
    let gated = source.stubs.gated.iter().map(|&entry| (entry, entry, 0));
    let all = functions
        .map(|function| (function.entry, function.entry, 0))
        .chain(gated)
        .chain(stubs);
    let mut entries: Vec<_> = all
        .filter_map(|(from, entry, level)| {
            Some([from.0, linked.entries.get(&entry)?.0, level.into()])
        })
        .collect();
    entries.sort_unstable();
    entries.dedup();
    entries
}

fn origins(copies: &[Assembly], linked: &Linked) -> Vec<[u64; 2]> {
    let mut origins = Vec::new();
    for (copy, start) in copies.iter().zip(&linked.starts) {
        let listed = copy.origins.iter().filter(|origin| origin.is_listed);
        origins.extend(listed.map(|origin| [start.0 + origin.offset as u64, origin.original.0]));
    }
    // A return address comes first, and the allocation rules know it by its original.
    origins.dedup_by_key(|origin| origin[0]);
    origins
}

pub fn add(
    editor: &mut Editor,
    source: &Source,
    settings: &Settings,
    request: &Request,
    (copies, linked): (&[Assembly], &Linked),
) -> Result<()> {
    let variables = (settings.variables.iter())
        .map(|(pages, slot)| [pages.start.0, pages.end - pages.start, slot.0]);
    let tables: [(Vec<u64>, usize); 4] = [
        (entries(source, linked).concat(), 3),
        (origins(copies, linked).concat(), 2),
        (variables.flatten().collect(), 3),
        (
            request
                .variables
                .pointers
                .iter()
                .map(|word| word.0)
                .collect(),
            1,
        ),
    ];
    let count = HEADER_WORDS + tables.iter().map(|table| table.0.len()).sum::<usize>();
    let start = editor.add_section(".harden.mask.map", Access::Read, count as u64 * WORD, WORD)?;
    let mut words = vec![
        settings.generator as u64,
        settings.links.0,
        linked.base.0,
        linked.bytes.len() as u64,
    ];
    let mut next = start.0 + HEADER_WORDS as u64 * WORD;
    for (table, width) in &tables {
        words.extend([next, (table.len() / width) as u64]);
        next += table.len() as u64 * WORD;
    }
    let mut bytes = Vec::new();
    for word in words
        .into_iter()
        .chain(tables.into_iter().flat_map(|table| table.0))
    {
        let word =
            i32::try_from(word).context("it reaches beyond 2 GB; harden it without --mask")?;
        bytes.extend(word.to_le_bytes());
    }
    editor.patch(start, &bytes)?;
    Ok(editor.add_version_note(&harden_runtime::mask::note(start.0))?)
}
