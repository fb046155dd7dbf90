//! Puts a library inside the domain.

use anyhow::{Context, Result};
use harden_analysis::plan::{Binding, Gates};
use harden_analysis::{Member, Plan, shown};
use harden_cfg::{BranchKind, Target};
use harden_elf::{Access, Editor, Image, PAGE_SIZE, Vaddr};

use super::stubs::{self, Stubs, relative};
use super::verdicts;

/// Returns the address of the library's `struct links`, and its stubs.
pub fn enclose(
    editor: &mut Editor,
    member: &Member,
    plan: &Plan,
    index: usize,
    first_gate: u32,
) -> Result<(Vaddr, Stubs)> {
    let (image, own) = (&member.image, &plan.members[index]);
    let mut passes = || -> Result<(Vaddr, Stubs)> {
        let links = editor.add_section(".harden.links", Access::ReadWrite, PAGE_SIZE, PAGE_SIZE)?;
        bind_directly(editor, image, &own.bindings)?;
        verdicts::apply(editor, &own.verdicts, links)?;
        let stubs = stubs::add(editor, image, &own.gates.gates, first_gate, links)?;
        lead_to_stubs(editor, image, &own.gates, &stubs)?;
        rename_imports(editor, image, harden_runtime::ALLOCATOR)?;
        if plan.heap.protect_streams {
            rename_imports(editor, image, harden_runtime::STREAMS)?;
        }
        Ok((links, stubs))
    };
    passes().with_context(|| shown(image.path()))
}

/// Changes the target of an instruction that ends in a 32-bit distance.
fn retarget(editor: &mut Editor, image: &Image, at: Vaddr, len: u8, target: Vaddr) -> Result<()> {
    let opcode = image.read(at, usize::from(len) - 4);
    let opcode = opcode.with_context(|| format!("no instruction at {at}"))?;
    Ok(editor.patch(at, &relative(at, opcode, target)?)?)
}

/// Every source of a function's address gives its stub, so pointers to it still compare equal.
fn lead_to_stubs(editor: &mut Editor, image: &Image, gates: &Gates, stubs: &Stubs) -> Result<()> {
    for (index, entry) in &gates.symbols {
        let (stub, size) = stubs[entry];
        editor.set_symbol_value(*index, stub, size)?;
    }
    for (tag, entry) in &gates.dynamic_tags {
        editor.set_dynamic(*tag, stubs[entry].0.0)?;
    }
    for relocation in &gates.relocations {
        editor.set_relative_target(relocation, stubs[&Vaddr(relocation.addend as u64)].0)?;
    }
    for load in &gates.loads {
        retarget(editor, image, load.at, load.len, stubs[&load.target].0)?;
    }
    Ok(())
}

/// A branch of another form keeps its route, and passes the stub.
fn bind_directly(editor: &mut Editor, image: &Image, bindings: &[Binding]) -> Result<()> {
    for &Binding { branch, function } in bindings {
        let at = branch.at;
        match (branch.target, branch.kind, branch.len) {
            (Target::Direct(_), _, 5..) => retarget(editor, image, at, branch.len, function)?,
            // The prefix fills the sixth byte, so the return address stays the same.
            (Target::Slot(_), BranchKind::Call, 6) => {
                editor.patch(at, &relative(at, &[0x67, 0xe8], function)?)?;
            }
            (Target::Slot(_), BranchKind::Jump, 6) => {
                editor.patch(at, &relative(at, &[0x90, 0xe9], function)?)?;
            }
            _ => {}
        }
    }
    Ok(())
}

fn rename_imports(editor: &mut Editor, image: &Image, names: &[(&str, &str)]) -> Result<()> {
    for symbol in image.dynamic_symbols().iter().filter(|s| !s.defined) {
        if let Some((_, ours)) = names.iter().find(|(name, _)| *name == symbol.name) {
            editor.rename_import(symbol.index, ours)?;
        }
    }
    Ok(())
}
