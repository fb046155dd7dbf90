//! Sends chosen branches through a gate of their own.

use anyhow::{Context, Result};
use harden_analysis::plan::{CallGate, Callee, Change};
use harden_cfg::{Branch, BranchKind, Target};
use harden_elf::{Access, Editor, Image, Vaddr};
use harden_runtime::tables::Gate;

use super::stubs::{Request, Stub, relative};
use crate::mask::{self, Route};

/// `nop; jmp [slot]` and a trap. The `nop` tells it from the jump to the runtime.
pub const THUNK: [u8; 3] = [0x90, 0xff, 0x25];
const THUNK_SIZE: u64 = 8;

/// Changes the target of an instruction that ends in a 32-bit distance.
pub fn retarget(editor: &mut Editor, image: &Image, at: Vaddr, len: u8, to: Vaddr) -> Result<()> {
    let opcode = image.read(at, usize::from(len) - 4);
    let opcode = opcode.with_context(|| format!("no instruction at {at}"))?;
    Ok(editor.patch(at, &relative(at, opcode, to)?)?)
}

/// A branch of another form keeps its route, and passes the function's own stub.
pub fn redirect(editor: &mut Editor, image: &Image, branch: &Branch, to: Vaddr) -> Result<()> {
    let at = branch.at;
    let opcode = match (branch.target, branch.kind, branch.len) {
        (Target::Direct(_), _, 5..) => return retarget(editor, image, at, branch.len, to),
        // The prefix fills the sixth byte, so the return address stays the same.
        (Target::Slot(_), BranchKind::Call, 6) => [0x67, 0xe8],
        (Target::Slot(_), BranchKind::Jump, 6) => [0x90, 0xe9],
        _ => return Ok(()),
    };
    Ok(editor.patch(at, &relative(at, &opcode, to)?)?)
}

/// Returns what the gates of file `index` need: a stub each, and an entry in the runtime's table.
pub fn prepare(
    editor: &mut Editor,
    gates: &[CallGate],
    index: usize,
    all: &mut mask::Stubs,
) -> Result<Vec<(Request, Gate)>> {
    let imports = gates
        .iter()
        .filter(|gate| matches!(gate.callee, Callee::Import(_)));
    let size = imports.count() as u64 * THUNK_SIZE;
    let mut thunk = Vaddr(0);
    if size > 0 {
        thunk = editor.add_section(".harden.imports", Access::Execute, size, THUNK_SIZE)?;
        editor.add_leaf_unwind(thunk..thunk + size)?;
        all.code.push(thunk..thunk + size);
    }
    let mut prepared = Vec::new();
    for gate in gates {
        let (owner, address) = match gate.callee {
            Callee::Function(function) => (function.member(), function.address()),
            Callee::Import(slot) => {
                editor.patch(thunk, &relative(thunk, &THUNK, slot)?)?;
                all.routes.insert(thunk, Route::Slot(slot));
                thunk += THUNK_SIZE;
                (index, Vaddr(thunk.0 - THUNK_SIZE))
            }
        };
        let request = Request {
            has_landing_pad: false,
            hot: (gate.hot && owner == index).then_some(address),
            change: gate.change,
        };
        let entry = Gate {
            image: owner + 1,
            address: address.0,
            many_arguments: gate.many_arguments,
            wide_result: gate.wide_result,
            raises: gate.change == Change::Raise,
            lowers: gate.change == Change::Lower,
            no_arguments: gate.change == Change::Lower,
            ..Gate::default()
        };
        prepared.push((request, entry));
    }
    Ok(prepared)
}

pub fn lead_to_stubs(
    editor: &mut Editor,
    image: &Image,
    gates: &[CallGate],
    stubs: &[Stub],
) -> Result<()> {
    for (gate, stub) in gates.iter().zip(stubs) {
        for branch in &gate.branches {
            redirect(editor, image, branch, stub.start)?;
        }
    }
    Ok(())
}
