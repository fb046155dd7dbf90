//! Builds the hardened files: the domain's libraries, the runtime, and the program that loads them.

mod aliases;
mod calls;
mod embed;
mod library;
mod loading;
mod own;
mod program;
mod runs;
mod runtime;
mod sandbox;
pub(crate) mod stubs;
pub mod variables;
mod verdicts;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use harden_analysis::linked::is_static;
use harden_analysis::plan::Run;
use harden_analysis::plan::keyed::Scope;
use harden_analysis::{Plan, Target};
use harden_elf::{Editor, Image, Vaddr};

use crate::gadgets::{Fix, remove_gadgets_except};
use crate::{checks, mask};

pub use loading::libraries_folder;

/// A file to write.
pub struct Output {
    /// Its name in the folder of libraries, or `None` for the main output.
    pub name: Option<String>,
    pub bytes: Vec<u8>,
    /// What the last pass did.
    pub fixes: Vec<Fix>,
    pub mask: Option<mask::Summary>,
    pub checks: Option<checks::Summary>,
    /// In a sandboxed library, the branches that may call back and have no gate.
    pub ungated: Vec<Vaddr>,
}

/// What takes edits of its own: the gates for which instructions must move, and masking.
#[derive(Default)]
struct Moves<'a> {
    links: Vaddr,
    runs: &'a [Run],
    falls_back: bool,
    /// Those that may lead out of the sandbox, in order.
    branches: &'a [Vaddr],
    /// Functions, each with the word for its gate.
    entries: BTreeMap<Vaddr, u32>,
    stubs: mask::Stubs,
    mask: Option<mask::Request<'a>>,
    /// The keyed heap against which its accesses are checked.
    checks: Option<Scope>,
}

fn finish(editor: Editor, original: &Image, moves: &Moves, name: Option<&str>) -> Result<Output> {
    let mut edited = Image::parse(original.path(), editor.finish()?)?;
    let (mut gates, mut fixes) = (Vec::new(), Vec::new());
    let mut clean = |image: &Image, gates: &[Vaddr]| {
        let clean = remove_gadgets_except(image, gates)?;
        fixes.extend(clean.fixes);
        anyhow::Ok(clean.bytes)
    };
    // Copies refer to data where the removal of sequences leaves it.
    let mut to_mask = None;
    if let Some(request) = &moves.mask {
        edited = Image::parse(original.path(), clean(&edited, &[])?)?;
        to_mask = Some((request, edited.clone()));
    }
    if !moves.entries.is_empty() {
        let bytes = own::add_to_entries(&edited, &moves.entries, moves.links, to_mask.is_some())?;
        edited = Image::parse(original.path(), bytes)?;
    }
    let mut ungated = Vec::new();
    if !moves.branches.is_empty() {
        let bytes;
        (bytes, ungated) = sandbox::gate_branches(&edited, moves.branches, moves.links)?;
        edited = Image::parse(original.path(), bytes)?;
    }
    if !moves.runs.is_empty() {
        let bytes;
        (bytes, gates) = runs::add(&edited, moves.runs, moves.links, moves.falls_back)?;
        edited = Image::parse(original.path(), bytes)?;
    }
    let (mut bytes, mut summary) = (clean(&edited, &gates)?, None);
    if let Some((request, gated)) = to_mask {
        let (masked, done) = mask::add(
            &Image::parse(original.path(), bytes)?,
            &gated,
            &moves.stubs,
            request,
        )?;
        (bytes, summary) = (
            clean(&Image::parse(original.path(), masked)?, &gates)?,
            Some(done),
        );
    }
    let mut checks = None;
    if let Some(scope) = moves.checks {
        let loads = original
            .segments()
            .iter()
            .filter(|segment| segment.is_load());
        let stock_end = loads.map(|load| load.end()).max().unwrap_or_default();
        let (checked, done) =
            checks::add(&Image::parse(original.path(), bytes)?, stock_end, scope)?;
        (bytes, checks) = (
            clean(&Image::parse(original.path(), checked)?, &gates)?,
            Some(done),
        );
    }
    Ok(Output {
        checks,
        name: name.map(str::to_owned),
        bytes,
        fixes,
        mask: summary,
        ungated,
    })
}

fn mask_request<'a>(
    plan: &'a Plan,
    index: usize,
    placed: &variables::Placed,
) -> Option<mask::Request<'a>> {
    Some(mask::Request {
        generator: plan.mask?,
        variables: placed.masked.clone(),
        hints: plan.hints.get(index)?,
    })
}

pub struct Settings<'a> {
    /// Marks the files, so that the runtime can refuse a mixture from different plans.
    pub plan_id: &'a str,
    /// The name of the folder of libraries, which lies beside the main output, or its absolute path.
    pub folder: &'a str,
    /// The input is setuid or setgid, or has capabilities.
    pub is_privileged: bool,
    /// Where violations are logged in place of ending the process: absolute, or from that folder.
    pub log: Option<&'a Path>,
    /// Page permissions stand in for protection keys where the output gets none.
    pub falls_back: bool,
    /// The runtime closes the kernel's ways round keys.
    pub locks_down: bool,
}

/// Such a library has no place in the runtime's tables.
fn check_only(image: &Image, soname: &str, settings: &Settings) -> Result<Output> {
    let mut editor = loading::open(image, settings)?;
    let number = harden_runtime::tables::MOST_IMAGES;
    editor.add_version_note(&harden_runtime::note(settings.plan_id, number, 0))?;
    loading::load_runtime_beside(&mut editor, image, settings.folder)?;
    let moves = Moves {
        checks: Some(Scope::All),
        ..Moves::default()
    };
    finish(editor, image, &moves, Some(soname))
}

pub fn rewrite(target: &Target, plan: &Plan, settings: &Settings) -> Result<Vec<Output>> {
    let Settings {
        plan_id, folder, ..
    } = *settings;
    let input_index = target.member_index(&target.input);
    let mut outputs = Vec::new();
    let mut stubs = Vec::new();
    let mut gates = Vec::new();
    for (index, member) in target.members.iter().enumerate() {
        let image = &member.image;
        let mut editor = loading::open(image, settings)?;
        let mut moves = Moves::default();
        stubs.push(library::enclose(
            &mut editor,
            image,
            plan,
            index,
            &mut gates,
            &mut moves,
        )?);
        let placed = variables::apply(&mut editor, image, &plan.members[index].variables)?;
        moves.mask = mask_request(plan, index, &placed);
        moves.falls_back = settings.falls_back;
        moves.checks = plan.keyed.as_ref().map(|keyed| keyed.scope);
        editor.add_version_note(&harden_runtime::note(plan_id, index + 1, moves.links.0))?;
        let is_input = input_index == Some(index);
        if is_input {
            loading::load_bundle(&mut editor, target, plan, folder)?;
        } else {
            loading::load_runtime_beside(&mut editor, image, folder)?;
        }
        let name = (!is_input).then_some(member.soname.as_str());
        outputs.push(finish(editor, image, &moves, name)?);
    }
    let mut placed = Vec::new();
    if input_index.is_none() {
        let own: Vec<Output>;
        (own, placed) = program::rewrite(target, plan, settings, &mut gates)?
            .into_iter()
            .unzip();
        outputs.extend(own);
    }
    let sandboxed = sandbox::rewrite(target, plan, settings, &mut gates)?;
    let tables = runtime::tables(target, plan, (&stubs, &placed), gates, &outputs, settings)?;
    if is_static(&target.input) {
        return Ok(vec![embed::runtime(
            &target.input,
            outputs,
            tables,
            settings,
        )?]);
    }
    outputs.extend(sandboxed);
    for (soname, image) in plan.keyed.iter().flat_map(|keyed| &keyed.libraries) {
        outputs.push(check_only(image, soname, settings)?);
    }
    outputs.push(runtime::with_tables(target, plan, &tables, settings)?);
    Ok(outputs)
}
