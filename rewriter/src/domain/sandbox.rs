//! Puts a library in the sandbox: a stub on each way in, and a gate on each way out.
//!
//! A branch that may lead to the program moves to a stub, where the runtime looks at its target:
//!
//! ```text
//!     mov  r11, TARGET
//!     call [links.branch]        ; or jmp, for a tail call
//! ```

use anyhow::{Context, Result};
use harden_analysis::plan::sandbox::Library;
use harden_analysis::{Member, Plan, Target, shown};
use harden_cfg::Cfg;
use harden_elf::{Access, Editor, Image, Vaddr, abi};
use harden_runtime::sandbox::{self, LINK_BRANCH, Tables};
use harden_runtime::tables::{FIRST_GATE, Gate};
use iced_x86::{Code, Instruction, MemoryOperand, OpKind, Register};

use super::library::{lead_to_stubs, on_entry};
use super::moves::{Moves, finish};
use super::{Output, Settings, add_links, loading, stubs};
use crate::gadgets::{Changes, RULES};
use crate::mover::{Mover, Stub};

/// The runtime's number for the first library, which comes after the input and the other own files.
fn first_image(target: &Target, plan: &Plan) -> usize {
    1 + target.members.len() + plan.program.files.len().max(1)
}

fn rewrite_one(
    (library, planned): (&Member, &Library),
    number: usize,
    settings: &Settings,
    table: &mut Vec<Gate>,
) -> Result<Output> {
    let image = &library.image;
    let mut editor = loading::open(image, settings)?;
    let links = add_links(&mut editor)?;
    let first_gate = FIRST_GATE + u32::try_from(table.len())?;
    let mut requests = Vec::new();
    for (gate, &(_, stack_bytes)) in planned.gates.gates.iter().zip(&planned.entries) {
        let (request, entry) = on_entry(image, gate, number - 1);
        requests.push(request);
        table.push(Gate {
            lent_bytes: stack_bytes,
            ..entry
        });
    }
    let (_, stubs) = stubs::add(&mut editor, &requests, first_gate, links)?;
    let entries = planned.gates.gates.iter().map(|gate| gate.entry);
    lead_to_stubs(
        &mut editor,
        image,
        &planned.gates,
        &entries.zip(stubs).collect(),
    )?;
    if planned.imports_from_program {
        loading::add_flag(&mut editor, image, abi::DF_1_NOW, settings)?;
    }
    editor.add_version_note(&harden_runtime::note(settings.plan_id, number, links.0))?;
    loading::load_runtime_beside(&mut editor, image, settings.folder)?;
    let moves = Moves {
        links,
        branches: &planned.branches,
        ..Moves::default()
    };
    finish(editor, image, &moves, Some(&library.soname))
}

/// The libraries' gates are the last in `table`.
pub fn rewrite(
    target: &Target,
    plan: &Plan,
    settings: &Settings,
    table: &mut Vec<Gate>,
) -> Result<Vec<Output>> {
    let libraries = target
        .sandboxed
        .libraries
        .iter()
        .zip(&plan.sandbox.libraries);
    (libraries.zip(first_image(target, plan)..))
        .map(|(library, number)| rewrite_one(library, number, settings, table))
        .collect()
}

/// Adds the sandbox's own tables to the runtime, whose other tables have `gate_count` gates.
pub fn add_tables(
    editor: &mut Editor,
    target: &Target,
    plan: &Plan,
    gate_count: usize,
) -> Result<()> {
    let planned = &plan.sandbox;
    let entries = planned
        .libraries
        .iter()
        .flat_map(|library| &library.entries);
    let entries = Vec::from_iter(entries.map(|(entry, _)| entry));
    let with_gates = (first_image(target, plan)..).zip(&target.sandboxed.libraries);
    let needed = target
        .sandboxed
        .needed
        .iter()
        .map(|name| (0, name.as_str()));
    let tables = Tables {
        facts: &planned.facts,
        variables: planned.variables.clone(),
        first_gate: FIRST_GATE as usize + gate_count - entries.len(),
        entries,
        libraries: (with_gates.map(|(image, l)| (image, l.soname.as_str())))
            .chain(needed)
            .collect(),
        closes_stacks: planned.closes_stacks,
        closes_mappings: planned.closes_mappings,
    };
    let last_image = first_image(target, plan) + planned.libraries.len();
    let bytes = tables
        .encode()
        .filter(|_| last_image <= harden_runtime::tables::MOST_IMAGES);
    let bytes = bytes.with_context(|| {
        format!(
            "{}: the sandbox has too many libraries, or one with too long a SONAME; name fewer",
            shown(target.input.path())
        )
    })?;
    let at = editor.add_section(".harden.sandbox", Access::Read, bytes.len() as u64, 8)?;
    editor.patch(at, &bytes)?;
    Ok(editor.add_version_note(&sandbox::note(at.0))?)
}

fn emit_gated(stub: &mut Stub, branch: &Instruction, links: Vaddr) -> Option<()> {
    let load = match branch.op0_kind() {
        OpKind::Register => {
            Instruction::with2(Code::Mov_r64_rm64, Register::R11, branch.op0_register())
        }
        _ => {
            let target = MemoryOperand::new(
                branch.memory_base(),
                branch.memory_index(),
                branch.memory_index_scale(),
                branch.memory_displacement64() as i64,
                branch.memory_displ_size(),
                false,
                // DS is `notrack` here.
                Some(branch.segment_prefix())
                    .filter(|&s| s != Register::DS)
                    .unwrap_or_default(),
            );
            Instruction::with2(Code::Mov_r64_rm64, Register::R11, target)
        }
    };
    stub.emit(load.ok()?)?;
    let gate = MemoryOperand::with_base_displ(Register::RIP, (links + LINK_BRANCH).0 as i64);
    stub.emit(Instruction::with1(branch.code(), gate).ok()?)
}

/// Also returns the branches that have no room for a gate. Their targets keep the sandbox's rights.
pub fn gate_branches(
    image: &Image,
    branches: &[Vaddr],
    links: Vaddr,
) -> Result<(Vec<u8>, Vec<Vaddr>)> {
    let cfg = Cfg::recover(image)?;
    let base = Changes::next_stub_base(image)?;
    let replace = |stub: &mut Stub, instruction: &Instruction| match branches
        .binary_search(&Vaddr(instruction.ip()))
    {
        Ok(_) => emit_gated(stub, instruction, links).map(|()| true),
        Err(_) => Some(false),
    };
    let mut mover = Mover::new(image, &cfg, RULES, base, Vec::new());
    mover.replace(&replace, branches);
    for &at in branches {
        // A later branch may still take this one along.
        let _ = mover.relocate_at(at);
    }
    let left = branches.iter().filter(|&&at| !mover.is_patched(at..at + 1));
    let left = left.copied().collect();
    Ok((Changes::of_mover(mover, base).write(image)?, left))
}
