//! Plans `--keyed-heap`: which files have their accesses checked.

use anyhow::{Result, bail, ensure};
use harden_elf::Image;

use super::warnings::file_name;
use super::{Program, Warning};
use crate::linked::is_static;
use crate::trace::workload::is_system_file;
use crate::{Target, shown};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The protected heaps, in the files that handle secrets.
    Secrets,
    /// Every allocation, in every file but the system's.
    All,
}

pub struct Keyed {
    pub scope: Scope,
    /// The libraries that are bundled only for their checks, by SONAME.
    pub libraries: Vec<(String, Image)>,
    pub warnings: Vec<Warning>,
}

impl Scope {
    pub fn name(self) -> &'static str {
        match self {
            Self::Secrets => "secrets",
            Self::All => "all",
        }
    }

    /// Refuses what cannot have a keyed heap, before any time goes into tracing.
    pub fn check(self, target: &Target) -> Result<()> {
        let input = &target.input;
        ensure!(
            !is_static(input) && input.interpreter().is_some(),
            "{}: is not a dynamically linked program, which --keyed-heap needs; give the program \
             that loads it, or a dynamically linked build",
            shown(input.path())
        );
        if let Some(image) = target.other_allocator().filter(|_| self == Self::All) {
            bail!(
                "{}: defines its own malloc, which --keyed-heap=all cannot replace; use a build \
                 with the C library's allocator",
                shown(image.path())
            );
        }
        Ok(())
    }
}

/// It walks the stack, and allocates nothing that its callers see.
const UNWINDER: &str = "libgcc_s.so";

impl Keyed {
    pub fn plan(target: &Target, program: &Program, scope: Scope) -> Self {
        let mut plan = Self {
            scope,
            libraries: Vec::new(),
            warnings: Vec::new(),
        };
        let is_rewritten = |image: &Image| {
            target.member_index(image).is_some()
                || program
                    .files
                    .iter()
                    .any(|own| own.image.bytes() == image.bytes())
        };
        let at_start = target.search_order().count();
        for (index, image) in target
            .images()
            .enumerate()
            .skip(1)
            .filter(|_| scope == Scope::All)
        {
            let name = image
                .soname()
                .map_or_else(|| file_name(image), str::to_owned);
            let cause = match image.soname() {
                _ if is_system_file(&name) || name.starts_with(UNWINDER) || is_rewritten(image) => {
                    continue;
                }
                _ if target.is_excluded(image) => "it is excluded",
                _ if index >= at_start => "it is loaded with dlopen",
                None => "it has no SONAME, so a bundled copy would not be used",
                Some(_) => {
                    plan.libraries.push((name, image.clone()));
                    continue;
                }
            };
            let text =
                format!("its objects are keyed, and its own accesses are not checked: {cause}");
            plan.warnings.push(Warning::new(name, text));
        }
        plan
    }
}
