//! Puts the runtime inside a statically linked program, which has no ld.so to load it.
//!
//! ```text
//! | the program | its stubs | the runtime and its tables | hooks |
//! ```
//!
//! All below the runtime is what a dynamically linked program would be, so the tables describe it
//! in the same way. `docs/static.md` has the method.

mod hooks;
mod segments;
#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use harden_analysis::linked::Functions;
use harden_analysis::shown;
use harden_cfg::Cfg;
use harden_elf::{Editor, Image, Vaddr};
use harden_runtime::LINK_LEVEL_OFFSET;
use harden_runtime::embedded::{self, FOLDER_NOTE_PREFIX, NOTE_PREFIX};
use harden_runtime::tables::Tables;

use super::{Output, Settings, runtime};
use crate::gadgets::{remove_gadgets_except, wrpkru_sequences};

/// The runtime, where it lies in the program.
struct Placed<'a> {
    library: &'a Image,
    start: Vaddr,
}

impl Placed<'_> {
    fn export(&self, name: &str) -> Result<Vaddr> {
        let mut symbols = self.library.dynamic_symbols().iter();
        let symbol = symbols.find(|symbol| symbol.defined && symbol.name == name);
        let symbol = symbol.with_context(|| format!("the runtime does not export {name}"))?;
        Ok(self.start + symbol.value.0)
    }
}

/// The C library runs some of its code before the runtime can start, and that code may have gates.
fn skip_gates_at_first(editor: &mut Editor, program: &Image) -> Result<i64> {
    let offset = editor.grow_tls(1, 1)?;
    editor.patch_tls(offset, &[embedded::NO_LEVEL])?;
    let note = program.version_note(harden_runtime::NOTE_PREFIX);
    let links = note.and_then(|note| u64::from_str_radix(note.rsplit(' ').next()?, 16).ok());
    if let Some(links @ 1..) = links {
        editor.patch(Vaddr(links) + LINK_LEVEL_OFFSET, &offset.to_le_bytes())?;
    }
    Ok(offset)
}

/// Gives the one `gated` file, which is `stock` with its gates, the runtime and their `tables`.
pub fn runtime(
    stock: &Image,
    gated: Vec<Output>,
    mut tables: Tables,
    settings: &Settings,
) -> Result<Output> {
    let functions = Functions::find(stock, &Cfg::recover(stock)?);
    let errno = functions.check(stock)?;
    let at = || shown(stock.path());
    let Ok([program]) = <[Output; 1]>::try_from(gated) else {
        bail!(
            "{}: is statically linked, and code that it loads cannot be given gates; leave that out with --exclude",
            at()
        );
    };
    ensure!(
        !tables.own.reads_secret_input,
        "{}: its standard input cannot be made unbuffered; trace it again",
        at()
    );
    // The runtime's folder is the program's own, and not one below it.
    tables.log = (tables.log).map(|log| log.strip_prefix(b"../").unwrap_or(&log).to_vec());
    let (library, tables) =
        runtime::add_tables(embedded::LIBRARY, stock, &tables, settings.plan_id)?;
    let library = Image::parse(Path::new(harden_runtime::SONAME), library)?;

    let gated = Image::parse(stock.path(), program.bytes)?;
    let mut editor = Editor::new(&gated)?;
    let range = segments::add(&mut editor, &library).with_context(at)?;
    let no_level_offset = skip_gates_at_first(&mut editor, &gated)?;
    let placed = Placed {
        library: &library,
        start: range.start,
    };
    let joined = Image::parse(stock.path(), editor.finish()?)?;
    let (hooked, hooks) = hooks::add(&joined, &functions, &placed)?;

    let mut editor = Editor::new(&hooked)?;
    let originals = functions.named().map(|(name, entry)| {
        let hook = hooks.iter().find(|hook| hook.name == name);
        (name, hook.map_or(entry, |hook| hook.original).0)
    });
    let described = embedded::Program {
        errno_offset: errno,
        no_level_offset,
        runtime_address: range.start.0,
        functions: originals.collect(),
    };
    let described =
        (described.encode()).with_context(|| format!("{}: is larger than 2 GB", at()))?;
    editor.patch(placed.export(embedded::PROGRAM)?, &described)?;
    let places = [range.start, range.end, range.start + tables.0].into_iter();
    let places = places.chain(hooks.iter().map(|hook| hook.test));
    let places: Vec<_> = places.map(|at| format!("{:x}", at.0)).collect();
    editor.add_version_note(&format!("{NOTE_PREFIX}{}", places.join(" ")))?;
    editor.add_version_note(&format!("{FOLDER_NOTE_PREFIX}{}", settings.folder))?;
    let whole = Image::parse(stock.path(), editor.finish()?)?;

    // The program has been through the last pass, so what it still has are gates.
    let in_runtime = wrpkru_sequences(&library).map(|at| range.start + at.0);
    let gates: Vec<_> = wrpkru_sequences(&gated).chain(in_runtime).collect();
    let clean = remove_gadgets_except(&whole, &gates)?;
    Ok(Output {
        fixes: [program.fixes, clean.fixes].concat(),
        ..Output::new(None, clean.bytes)
    })
}
