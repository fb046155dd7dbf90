//! Copies the runtime's segments into a program, at the distances that they have from each other.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use harden_elf::{Access, Editor, Image, PAGE_SIZE, Segment, Vaddr, abi};

/// Returns the pages that they fill.
pub fn add(editor: &mut Editor, runtime: &Image) -> Result<Range<Vaddr>> {
    let loads: Vec<_> = runtime.segments().iter().filter(|s| s.is_load()).collect();
    let mut start = None;
    let mut filled = 0;
    for (index, load) in loads.iter().enumerate() {
        let next_page = loads
            .get(index + 1)
            .map(|next| next.vaddr.0 / PAGE_SIZE * PAGE_SIZE);
        let end = next_page.unwrap_or(load.end().0.next_multiple_of(PAGE_SIZE));
        let stored_end = (load.vaddr.0 + load.file_size)
            .next_multiple_of(PAGE_SIZE)
            .min(end);
        let (name, access) = kind_of(load);
        // A writable section of nothing but zeros takes no room in the file.
        let rest = if access == Access::ReadWrite {
            ".harden.runtime.bss"
        } else {
            name
        };
        for (name, end) in [(name, stored_end), (rest, end)] {
            if end > filled {
                let at = editor.add_section(name, access, end - filled, PAGE_SIZE)?;
                let start = *start.get_or_insert(at);
                ensure!(at == start + filled, "the runtime does not fit at {start}");
                filled = end;
            }
        }
        let bytes = runtime.read(load.vaddr, load.file_size as usize);
        editor.patch(
            start.unwrap_or_default() + load.vaddr.0,
            bytes.unwrap_or_default(),
        )?;
    }
    let start = start.context("the runtime is empty")?;
    bind_thread_locals(editor, runtime, start)?;
    let frames = runtime.section(".eh_frame").and_then(|section| {
        Some((
            runtime.read(section.vaddr, section.size as usize)?,
            section.vaddr,
        ))
    });
    let (records, at) = frames.context("the runtime has no unwind tables")?;
    editor.adopt_unwind(records, start + at.0)?;
    Ok(start..start + filled)
}

fn kind_of(load: &Segment) -> (&'static str, Access) {
    match (load.is_executable(), load.flags & abi::PF_W != 0) {
        (true, _) => (".harden.runtime.text", Access::Execute),
        (false, true) => (".harden.runtime.data", Access::ReadWrite),
        (false, false) => (".harden.runtime.rodata", Access::Read),
    }
}

/// Leaves only the relocations that depend on where the kernel puts the program.
fn bind_thread_locals(editor: &mut Editor, runtime: &Image, start: Vaddr) -> Result<()> {
    let block = runtime
        .segment(abi::PT_TLS)
        .context("the runtime has no TLS")?;
    let offset = editor.grow_tls(block.mem_size, block.align)?;
    let initial = runtime.read(block.vaddr, block.file_size as usize);
    editor.patch_tls(offset, initial.unwrap_or_default())?;
    for relocation in runtime.relocations() {
        let symbol = runtime.dynamic_symbols().get(relocation.symbol);
        match relocation.kind {
            abi::R_X86_64_RELATIVE => {}
            abi::R_X86_64_GLOB_DAT if symbol.is_some_and(|symbol| !symbol.defined) => {}
            abi::R_X86_64_TPOFF64 if relocation.symbol == 0 => {
                let value = offset + relocation.addend;
                editor.patch(start + relocation.at.0, &value.to_le_bytes())?;
            }
            kind => bail!("the runtime has a relocation of type {kind}; build harden with GNU ld"),
        }
    }
    Ok(())
}
