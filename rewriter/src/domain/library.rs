//! Puts a library inside the domains, or gives the program the gates that a log asked for.

use std::collections::HashMap;

use anyhow::{Context, Result};
use harden_analysis::plan::{self, Change, Gates};
use harden_analysis::{Plan, Target, shown};
use harden_elf::{Editor, Image, Vaddr};
use harden_runtime::tables::{FIRST_GATE, Gate};
use harden_runtime::{LEVEL_CONNECTION, LEVEL_LONG_TERM};

use super::calls::{self, redirect, retarget};
use super::moves::{Moves, finish};
use super::stubs::{self, ENDBR64, Request, Stub};
use super::{Output, Settings, add_links, loading, mask_request, variables, verdicts};
use crate::mask::Route;
use crate::record::Record;

/// The stub on each function's entry.
pub type Stubs = HashMap<Vaddr, Stub>;

pub fn on_entry(image: &Image, gate: &plan::Gate, index: usize) -> (Request, Gate) {
    let request = Request {
        has_landing_pad: image.read(gate.entry, ENDBR64.len()) == Some(&ENDBR64),
        hot: gate.hot.then_some(gate.entry),
        change: gate.change,
    };
    let entry = Gate {
        image: index + 1,
        address: gate.entry.0,
        many_arguments: gate.many_arguments,
        wide_result: gate.wide_result,
        raises: gate.change == Change::Raise,
        lowers: gate.change == Change::Lower,
        lent_bytes: gate.lent_bytes,
        ..Gate::default()
    };
    (request, entry)
}

/// Where a stub leads masked code, which is inside a domain already.
fn route(gate: &Gate, index: usize) -> Route {
    let level = match (gate.raises, gate.lowers) {
        (true, _) => LEVEL_LONG_TERM,
        (_, true) => LEVEL_CONNECTION,
        _ => 0,
    };
    match gate.image == index + 1 && gate.lent_bytes == 0 {
        true => Route::Function {
            entry: Vaddr(gate.address),
            level,
        },
        false => Route::Gate {
            function: None,
            keeps: false,
            takes_vectors: true,
        },
    }
}

/// Rewrites the member `index`. Its gates are added to `table`.
pub fn rewrite(
    target: &Target,
    plan: &Plan,
    index: usize,
    settings: &Settings,
    table: &mut Vec<Gate>,
) -> Result<(Output, Stubs)> {
    let member = &target.members[index];
    let image = &member.image;
    let mut editor = loading::open(image, settings)?;
    let mut moves = Moves::default();
    let stubs = enclose(&mut editor, image, plan, index, table, &mut moves)?;
    let placed = variables::apply(&mut editor, image, &plan.members[index].variables)?;
    moves.mask = mask_request(plan, index, &placed);
    moves.falls_back = settings.falls_back;
    moves.checks = plan.keyed_scope();
    let note = harden_runtime::note(settings.plan_id, index + 1, moves.links.0);
    editor.add_version_note(&note)?;
    let is_input = target.member_index(&target.input) == Some(index);
    if is_input {
        loading::load_bundle(&mut editor, target, plan, settings.folder)?;
    } else {
        loading::load_runtime_beside(&mut editor, image, settings.folder)?;
    }
    let name = (!is_input).then_some(member.soname.as_str());
    Ok((finish(editor, image, &moves, name)?, stubs))
}

/// Returns the stubs on the file's entries. Its gates are added to `table`.
pub fn enclose<'a>(
    editor: &mut Editor,
    image: &Image,
    plan: &'a Plan,
    index: usize,
    table: &mut Vec<Gate>,
    moves: &mut Moves<'a>,
) -> Result<Stubs> {
    let (member, on_calls) = (plan.members.get(index), &plan.local[index].calls);
    let entries = member.map_or(&[][..], |own| &own.gates.gates);
    let mut passes = || -> Result<Stubs> {
        let links = add_links(editor)?;
        if let Some(own) = member {
            for binding in &own.bindings {
                redirect(editor, image, &binding.branch, binding.function)?;
            }
            let mut record = Record::default();
            for &(pooled, ordinary) in &own.unpooled {
                record.unpooled(pooled, ordinary);
            }
            record.write(image, editor)?;
            verdicts::apply(editor, &own.verdicts, links)?;
        }
        let wanted = calls::prepare(editor, on_calls, index, &mut moves.stubs)?.into_iter();
        let wanted = wanted.chain(entries.iter().map(|gate| on_entry(image, gate, index)));
        let (requests, gates): (Vec<_>, Vec<_>) = wanted.unzip();
        let first_gate = FIRST_GATE + u32::try_from(table.len())?;
        let (code, mut stubs) = stubs::add(editor, &requests, first_gate, links)?;
        moves.stubs.code.push(code);
        for (stub, gate) in stubs.iter().zip(&gates) {
            moves.stubs.routes.insert(stub.start, route(gate, index));
            moves
                .stubs
                .gated
                .extend((gate.image == index + 1).then_some(Vaddr(gate.address)));
        }
        table.extend(gates);
        let on_entries = stubs.split_off(on_calls.len());
        calls::lead_to_stubs(editor, image, on_calls, &stubs)?;
        let stubs = entries
            .iter()
            .map(|gate| gate.entry)
            .zip(on_entries)
            .collect();
        if let Some(own) = member {
            lead_to_stubs(editor, image, &own.gates, &stubs)?;
            rename_imports(editor, image, harden_runtime::ALLOCATOR)?;
            if own.maps_scratch {
                rename_imports(editor, image, harden_runtime::MAPPINGS)?;
            }
            if plan.heap.protect_streams {
                rename_imports(editor, image, harden_runtime::STREAMS)?;
            }
        }
        (moves.links, moves.runs) = (links, &plan.local[index].runs);
        Ok(stubs)
    };
    passes().with_context(|| shown(image.path()))
}

/// Every source of a function's address gives its stub, so pointers to it still compare equal.
pub fn lead_to_stubs(
    editor: &mut Editor,
    image: &Image,
    gates: &Gates,
    stubs: &Stubs,
) -> Result<()> {
    for (index, entry) in &gates.symbols {
        let Stub { start, size } = stubs[entry];
        editor.set_symbol_value(*index, start, size)?;
    }
    for (tag, entry) in &gates.dynamic_tags {
        editor.set_dynamic(*tag, stubs[entry].start.0)?;
    }
    for relocation in &gates.relocations {
        editor.set_relative_target(relocation, stubs[&Vaddr(relocation.addend as u64)].start)?;
    }
    for load in &gates.loads {
        retarget(editor, image, load.at, load.len, stubs[&load.target].start)?;
    }
    Ok(())
}

pub fn rename_imports(editor: &mut Editor, image: &Image, names: &[(&str, &str)]) -> Result<()> {
    for symbol in image.dynamic_symbols().iter().filter(|s| !s.defined) {
        if let Some((_, ours)) = names.iter().find(|(name, _)| *name == symbol.name) {
            editor.rename_import(symbol.index, ours)?;
        }
    }
    Ok(())
}
