//! Where the protection stops short for this particular program.

use harden_elf::Image;
use serde::{Deserialize, Serialize};

use super::Globals;
use super::program::Program;
use crate::{Profile, Target};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Warning {
    /// The name of the file that it is about.
    pub file: String,
    /// The imports that it is about, if any.
    pub imports: Vec<String>,
    pub text: String,
}

impl Warning {
    /// One that is about no import.
    pub fn new(file: impl Into<String>, text: impl Into<String>) -> Self {
        Self {
            file: file.into(),
            imports: Vec::new(),
            text: text.into(),
        }
    }
}

/// The first few of a list for a warning's text, and how many more there are.
pub fn abridged(all: impl ExactSizeIterator<Item = String>) -> String {
    const SHOWN: usize = 8;
    let rest = (all.len() > SHOWN).then(|| format!("{} more", all.len() - SHOWN));
    Vec::from_iter(all.take(SHOWN).chain(rest)).join(", ")
}

pub fn file_name(image: &Image) -> String {
    let name = image.path().file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

pub fn find(
    target: &Target,
    profile: &Profile,
    globals: &Globals,
    program: &Program,
) -> Vec<Warning> {
    let mut warnings = [&target.left_out[..], &target.warnings].concat();
    let outside = target
        .images()
        .filter(|image| target.member_index(image).is_none());
    for image in outside {
        let symbols = image.dynamic_symbols();
        let is_imported = |name: &&String| {
            symbols.iter().any(|s| !s.defined && s.name == **name) && !program.follows(image, name)
        };
        for rule in target.models.iter().flat_map(|model| &model.warnings) {
            let imports: Vec<String> = rule.imports.iter().filter(is_imported).cloned().collect();
            if !imports.is_empty() {
                warnings.push(Warning {
                    file: file_name(image),
                    imports,
                    text: rule.text.clone(),
                });
            }
        }
    }
    let mut about_member = |member: usize, text: String| {
        warnings.push(Warning::new(&target.members[member].soname, text));
    };
    for (page, cause) in &globals.unprotected {
        let at = page.address();
        let text =
            format!("secret globals in the page at {at} stay ordinary: it also holds {cause}");
        about_member(page.member(), text);
    }
    if profile.tagged_output > 0 {
        let count = profile.tagged_output;
        let text = format!(
            "the driver wrote out {count} bytes that were derived from secrets; the model lacks \
             a `public` rule, or the library leaks"
        );
        about_member(0, text);
    }
    warnings
}
