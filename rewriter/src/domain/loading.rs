//! Makes ld.so load the bundled files.
//!
//! Each is needed by its path, ahead of the original need by name. A search path could be overridden
//! by `LD_LIBRARY_PATH`; a path cannot. Once a file is loaded, ld.so gives it to everyone who asks
//! for its SONAME, which includes other libraries and modules that are opened later.

use std::path::Path;

use anyhow::Result;
use harden_analysis::{Plan, Target};
use harden_elf::{Editor, Image, abi};
use harden_runtime::SONAME;

use super::Settings;
use super::library::rename_imports;

/// An editor for a file that will lie in another folder than its original.
pub fn open<'a>(image: &'a Image, settings: &Settings) -> Result<Editor<'a>> {
    let mut editor = Editor::new(image)?;
    // ld.so distrusts a privileged program's folder, and an absolute path would make it trusted.
    if !(settings.is_privileged && image.interpreter().is_some()) {
        editor.keep_origin_paths(&harden_elf::origin(image))?;
    }
    if settings.falls_back {
        add_flag(&mut editor, image, 0, settings)?;
        rename_imports(&mut editor, image, harden_runtime::MAPPING_CHANGES)?;
    }
    Ok(editor)
}

/// Sets the file's own flags, this one, and those that the settings need.
pub fn add_flag(editor: &mut Editor, image: &Image, flag: u32, settings: &Settings) -> Result<()> {
    // The runtime changes the permissions of pages by their address, so it must see them go. ld.so
    // would unmap a file's secret variables unseen.
    let needed = if settings.falls_back {
        abi::DF_1_NODELETE
    } else {
        0
    };
    let flags = image.dynamic(abi::DT_FLAGS_1).unwrap_or(0) | u64::from(flag | needed);
    Ok(editor.set_dynamic(abi::DT_FLAGS_1, flags)?)
}

/// The runtime goes first, so that its `free` and `sigaction` are found before the C library's.
fn load_runtime(editor: &mut Editor, image: &Image, path: &str) -> Result<()> {
    let is_movable = |name: &&String| !name.contains('$');
    let first = image.needed().iter().find(is_movable);
    Ok(editor.insert_needed(path, first.map(String::as_str))?)
}

pub fn load_runtime_beside(editor: &mut Editor, library: &Image, folder: &str) -> Result<()> {
    let own = if folder.starts_with('/') {
        folder
    } else {
        "$ORIGIN"
    };
    load_runtime(editor, library, &format!("{own}/{SONAME}"))
}

pub fn load_bundle(editor: &mut Editor, target: &Target, plan: &Plan, folder: &str) -> Result<()> {
    let input = &target.input;
    // An absolute folder replaces `$ORIGIN`.
    let folder = Path::new("$ORIGIN").join(folder).display().to_string();
    load_runtime(editor, input, &format!("{folder}/{SONAME}"))?;
    let own = plan
        .program
        .files
        .iter()
        .skip(1)
        .filter(|file| !file.is_opened);
    let members = target.members.iter().chain(&target.sandboxed.libraries);
    let members = members.map(|member| &member.soname);
    let checked = plan
        .keyed
        .iter()
        .flat_map(|keyed| &keyed.libraries)
        .map(|library| &library.0);
    for soname in members.chain(own.map(|file| &file.name)).chain(checked) {
        if input.soname() != Some(soname) {
            let original = input.needed().contains(soname).then_some(soname.as_str());
            editor.insert_needed(&format!("{folder}/{soname}"), original)?;
        }
    }
    Ok(())
}

/// The folder, absolute or relative to a hardened file, that has its manifest and what it loads.
pub fn libraries_folder(hardened: &Image) -> Option<&str> {
    if let Some(folder) = hardened.version_note(harden_runtime::embedded::FOLDER_NOTE_PREFIX) {
        return Some(folder);
    }
    hardened.needed().iter().find_map(|name| {
        let folder = name
            .strip_prefix("$ORIGIN/")
            .unwrap_or(name)
            .strip_suffix(SONAME)?;
        Some(folder.trim_end_matches('/'))
    })
}
