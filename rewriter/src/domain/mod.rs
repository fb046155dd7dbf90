//! Builds the hardened files: the domain's libraries, the runtime, and the program that loads them.

mod library;
mod loading;
mod runtime;
mod stubs;
mod verdicts;

use anyhow::Result;
use harden_analysis::{Plan, Target};
use harden_elf::{Editor, Image};
use harden_runtime::tables::FIRST_GATE;

use crate::gadgets::{Fix, remove_gadgets};

pub use loading::libraries_folder;

/// A file to write.
pub struct Output {
    /// Its name in the folder of libraries, or `None` for the main output.
    pub name: Option<String>,
    pub bytes: Vec<u8>,
    /// What the last pass did.
    pub fixes: Vec<Fix>,
}

fn finish(editor: Editor, original: &Image, name: Option<&str>) -> Result<Output> {
    let edited = Image::parse(original.path(), editor.finish()?)?;
    let clean = remove_gadgets(&edited)?;
    Ok(Output {
        name: name.map(str::to_owned),
        bytes: clean.bytes,
        fixes: clean.fixes,
    })
}

/// `folder` is the name of the folder of libraries, which lies beside the main output. `plan_id`
/// marks the files, so that the runtime can refuse a mixture from different plans.
pub fn rewrite(target: &Target, plan: &Plan, plan_id: &str, folder: &str) -> Result<Vec<Output>> {
    let input_index = target.member_index(&target.input);
    let mut outputs = Vec::new();
    let mut stubs = Vec::new();
    let mut first_gate = FIRST_GATE;
    for (index, member) in target.members.iter().enumerate() {
        let mut editor = loading::open(&member.image)?;
        let (links, own_stubs) = library::enclose(&mut editor, member, plan, index, first_gate)?;
        stubs.push(own_stubs);
        first_gate += u32::try_from(plan.members[index].gates.gates.len())?;
        editor.add_version_note(&harden_runtime::note(plan_id, Some((index + 1, links.0))))?;
        let is_input = input_index == Some(index);
        if is_input {
            loading::load_bundle(&mut editor, target, folder)?;
        } else {
            loading::load_runtime_beside(&mut editor, &member.image)?;
        }
        let name = (!is_input).then_some(member.soname.as_str());
        outputs.push(finish(editor, &member.image, name)?);
    }
    if input_index.is_none() {
        let mut editor = loading::open(&target.input)?;
        editor.add_version_note(&harden_runtime::note(plan_id, None))?;
        loading::load_bundle(&mut editor, target, folder)?;
        outputs.push(finish(editor, &target.input, None)?);
    }
    outputs.push(runtime::with_tables(target, plan, &stubs, plan_id)?);
    Ok(outputs)
}
