//! The part of a report that is about `--keyed-heap`. What stays unchecked is among the warnings.

use harden_analysis::digest;
use harden_analysis::plan::{Warning, abridged};
use harden_rewriter::domain::Output;
use serde::{Deserialize, Serialize};

use super::{Source, Table};
use crate::analyse::Analysis;

#[derive(Serialize, Deserialize)]
pub struct Keyed {
    scope: String,
    /// Those that are bundled only for their checks.
    pub(super) libraries: Vec<Library>,
    /// Empty in a plan.
    files: Vec<File>,
}

#[derive(Serialize, Deserialize)]
pub struct Library {
    pub(super) soname: String,
    pub(super) source: Source,
}

#[derive(Serialize, Deserialize)]
struct File {
    file: String,
    functions: usize,
    accesses: usize,
    checks: usize,
    hoisted: usize,
    unchecked_functions: Vec<u64>,
    unchecked_instructions: usize,
}

impl Keyed {
    /// `None` if the heap is not keyed.
    pub fn of_plan(Analysis { plan, .. }: &Analysis) -> Option<Self> {
        let keyed = plan.keyed.as_ref()?;
        let libraries = keyed.libraries.iter().map(|(soname, image)| Library {
            soname: soname.clone(),
            source: Source::new(image.path(), digest(image.bytes())),
        });
        Some(Self {
            scope: keyed.scope.name().to_owned(),
            libraries: libraries.collect(),
            files: Vec::new(),
        })
    }

    /// `input` is the name of the file that the main output was made from.
    pub fn add_files(&mut self, outputs: &[Output], input: &str) {
        self.files.extend(outputs.iter().filter_map(|output| {
            let summary = output.checks.as_ref()?;
            Some(File {
                file: output.name.as_deref().unwrap_or(input).to_owned(),
                functions: summary.functions,
                accesses: summary.accesses,
                checks: summary.checks,
                hoisted: summary.hoisted,
                unchecked_functions: summary.unchecked.iter().map(|at| at.0).collect(),
                unchecked_instructions: summary.unchecked_instructions,
            })
        }));
    }

    pub fn warnings(&self) -> impl Iterator<Item = Warning> {
        let files = self
            .files
            .iter()
            .filter(|file| !file.unchecked_functions.is_empty());
        files.map(|file| {
            Warning::new(
                &file.file,
                format!(
                    "some accesses are not checked against the keyed heap, in the functions at {}",
                    abridged(file.unchecked_functions.iter().map(|at| format!("{at:#x}")))
                ),
            )
        })
    }

    pub fn summary(&self) -> String {
        let what = if self.scope == "all" {
            "every allocation"
        } else {
            "the protected heaps"
        };
        let sum = |field: fn(&File) -> usize| self.files.iter().map(field).sum::<usize>();
        match self.files.len() {
            0 => format!("Keyed heap for {what}"),
            count => format!(
                "Keyed heap for {what}; files: {count}; {} checks for {} accesses",
                sum(|file| file.checks),
                sum(|file| file.accesses)
            ),
        }
    }

    pub fn table(&self) -> Table {
        let rows = self.files.iter().map(|file| {
            [
                file.file.clone(),
                format!("{} functions", file.functions),
                format!(
                    "{} checks, {} of them hoisted; {} gathers and masked moves have none",
                    file.checks, file.hoisted, file.unchecked_instructions
                ),
            ]
        });
        Table::new(
            "Checked against the keyed heap",
            ["File", "Copied", "Checks"],
            rows,
        )
    }
}
