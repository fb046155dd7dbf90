//! What the passes share that add a copy of every function to a file.
//!
//! Masked copies have a layout of their own, and use only `assembly`, `link` and `unwind`. The others
//! keep the registers and the frame of their `originals` at every block, so either may lead into the
//! other. Those are made by `write`, get their own jump `tables`, and are reached by `entrances`.

#[macro_use]
pub mod assembly;

mod entrances;
pub mod link;
pub mod originals;
mod tables;
pub mod unwind;
pub mod write;

use anyhow::Result;
use harden_elf::{Access, Editor, PAGE_SIZE};

use crate::record::Record;
use assembly::Assembly;
pub use entrances::Remains;
use link::Linked;
use originals::Originals;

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
