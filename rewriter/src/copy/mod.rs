//! What the passes share that add a copy of every function to a file.
//!
//! Masked copies have a layout of their own, and use only `assembly`, `link` and `unwind`. The others
//! keep the registers and the frame of their `originals` at every block, so either may lead into the
//! other. Those are made by `write`, get their own jump `tables`, call through `slots`, and are
//! reached by `entrances`.

#[macro_use]
pub mod assembly;

mod entrances;
pub mod link;
pub mod originals;
mod slots;
mod tables;
pub mod unwind;
pub mod write;

use std::collections::HashMap;

use anyhow::Result;
use harden_elf::{Access, Editor, Image, PAGE_SIZE, Vaddr};

use crate::record::Record;
use assembly::Assembly;
pub use entrances::Remains;
use link::Linked;
use originals::Originals;

/// The symbol whose address the loader puts in each word.
pub fn slot_names(image: &Image) -> HashMap<Vaddr, &str> {
    let symbols = image.dynamic_symbols();
    (image.relocations().iter())
        .filter_map(|r| Some((r.at, symbols.get(r.symbol)?.name.as_str())))
        .filter(|(_, name)| !name.is_empty())
        .collect()
}

/// Puts the copies of `originals.functions` in a new section, and sends control to them.
pub fn install(
    editor: &mut Editor,
    originals: &Originals,
    copies: &[Assembly],
    section: &str,
) -> Result<(Linked, Remains)> {
    let size = link::size(copies);
    let start = editor.add_section(section, Access::Execute, size, PAGE_SIZE)?;
    let linked = link::link(copies, start)?;
    editor.patch(start, &linked.bytes)?;
    originals.tables.fill(editor, &linked)?;
    unwind::describe(editor, originals.image, (copies, &linked), |row| {
        Some(row.clone())
    })?;
    let mut record = Record::default();
    record.copies(start..start + size);
    let remains = entrances::patch(editor, originals, &linked, &mut record)?;
    record.write(originals.image, editor)?;
    Ok((linked, remains))
}
