//! Rewrites the input, and each other file whose own code handles secrets.

use anyhow::{Context, Result};
use harden_analysis::linked::is_static;
use harden_analysis::plan::keyed::Scope;
use harden_analysis::plan::program::OwnGate;
use harden_analysis::{Plan, Target, shown};
use harden_elf::{Editor, Image, Vaddr};
use harden_runtime::tables::Gate;

use super::moves::{Moves, finish};
use super::variables::{self, Placed};
use super::{Output, Settings, add_links, library, loading, mask_request, own};

/// Returns what is left to do by moving instructions, and where the file's variables went.
fn add_gates<'a>(
    editor: &mut Editor,
    image: &Image,
    plan: &'a Plan,
    index: usize,
    table: &mut Vec<Gate>,
) -> Result<(Moves<'a>, Placed)> {
    let mut moves = Moves::default();
    let logged = plan.local.get(index);
    if logged.is_some_and(|local| !local.calls.is_empty() || !local.runs.is_empty()) {
        library::enclose(editor, image, plan, index, table, &mut moves)?;
    }
    let (program, own_index) = (&plan.program, index - plan.members.len());
    let Some(file) = program.files.get(own_index) else {
        return Ok((moves, Placed::default()));
    };
    if moves.links == Vaddr(0) {
        moves.links = add_links(editor)?;
    }
    let gates: Vec<&OwnGate> = (program.gates.iter().filter(|g| g.at.member() == index)).collect();
    own::add_to_calls(
        editor,
        (image, file),
        &gates,
        plan.mask.is_some(),
        table,
        &mut moves,
    )?;
    library::rename_imports(editor, image, harden_runtime::OWN_PROCESSES)?;
    if !program.edges.is_empty() {
        library::rename_imports(editor, image, harden_runtime::OWN_ALLOCATOR)?;
    }
    let placed = variables::apply(editor, image, &program.variables[own_index])?;
    moves.mask = mask_request(plan, index, &placed);
    Ok((moves, placed))
}

/// The files are numbered after the members, with the input first.
pub fn rewrite(
    target: &Target,
    plan: &Plan,
    settings: &Settings,
    table: &mut Vec<Gate>,
) -> Result<Vec<(Output, Placed)>> {
    let others = plan.program.files.iter().skip(1);
    let files = others.map(|file| (&file.image, Some(file.name.as_str())));
    let files = [(&target.input, None)].into_iter().chain(files);
    let rewrite_one = |((image, name), index): ((&Image, Option<&str>), usize)| {
        let mut editor = loading::open(image, settings)?;
        let (mut moves, placed) = add_gates(&mut editor, image, plan, index, table)
            .with_context(|| shown(image.path()))?;
        moves.falls_back = settings.falls_back;
        let has_secrets = !plan.program.files.is_empty();
        let scope = plan.keyed_scope();
        moves.checks = scope.filter(|&scope| scope == Scope::All || has_secrets);
        let note = harden_runtime::note(settings.plan_id, index + 1, moves.links.0);
        editor.add_version_note(&note)?;
        match name {
            None if is_static(image) => {}
            None => loading::load_bundle(&mut editor, target, plan, settings.folder)?,
            Some(_) => loading::load_runtime_beside(&mut editor, image, settings.folder)?,
        }
        Ok((finish(editor, image, &moves, name)?, placed))
    };
    files.zip(target.members.len()..).map(rewrite_one).collect()
}
