//! Builds the hardened files: the domain's libraries, the runtime, and the program that loads them.

mod aliases;
mod calls;
mod embed;
mod library;
mod loading;
mod moves;
mod own;
mod program;
mod runs;
mod runtime;
mod sandbox;
pub(crate) mod stubs;
pub mod variables;
mod verdicts;

use std::path::Path;

use anyhow::Result;
use harden_analysis::linked::is_static;
use harden_analysis::plan::keyed::Scope;
use harden_analysis::{Plan, Target};
use harden_elf::{Access, Editor, Image, PAGE_SIZE, Vaddr};

use crate::gadgets::Fix;
use crate::{checks, mask};
use moves::{Moves, finish};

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

impl Output {
    fn new(name: Option<&str>, bytes: Vec<u8>) -> Self {
        Self {
            name: name.map(str::to_owned),
            bytes,
            fixes: Vec::new(),
            mask: None,
            checks: None,
            ungated: Vec::new(),
        }
    }
}

/// The end of a file in memory.
fn end_of(image: &Image) -> Vaddr {
    let loads = image.segments().iter().filter(|segment| segment.is_load());
    loads.map(|load| load.end()).max().unwrap_or_default()
}

/// The page that the runtime fills in as a file's `struct links`.
fn add_links(editor: &mut Editor) -> Result<Vaddr> {
    Ok(editor.add_section(".harden.links", Access::ReadWrite, PAGE_SIZE, PAGE_SIZE)?)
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
    let (mut outputs, mut stubs, mut gates) = (Vec::new(), Vec::new(), Vec::new());
    for index in 0..target.members.len() {
        let (output, on_entries) = library::rewrite(target, plan, index, settings, &mut gates)?;
        outputs.push(output);
        stubs.push(on_entries);
    }
    let mut placed = Vec::new();
    if target.member_index(&target.input).is_none() {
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
