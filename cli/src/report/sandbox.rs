//! The part of a report that is about `--sandbox`. Where it stops short is among the warnings.

use harden_analysis::plan::{Warning, abridged};
use harden_rewriter::domain::Output;
use serde::{Deserialize, Serialize};

use super::{Source, Table};
use crate::analyse::Analysis;

#[derive(Serialize, Deserialize)]
pub struct Sandbox {
    pub(super) libraries: Vec<Library>,
    /// The other libraries that have the sandbox's rights when one of those calls them.
    needed: Vec<String>,
    loans: Vec<Loan>,
    withheld_sites: usize,
    doubtful_sites: usize,
    closes_stacks: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Library {
    pub(super) soname: String,
    pub(super) source: Source,
    gates: usize,
    gates_seen: usize,
    gated_branches: usize,
}

#[derive(Serialize, Deserialize)]
struct Loan {
    memory: String,
    at: Vec<String>,
    bytes: Option<u32>,
}

pub fn ungated(output: &Output) -> Option<Warning> {
    let places = abridged(output.ungated.iter().map(ToString::to_string));
    (!places.is_empty()).then(|| Warning::new(output.name.clone().unwrap_or_default(), format!(
            "there is no room for a gate on the branches at {places}; a callback from there keeps \
             the sandbox's rights, and stops the program if it needs more"
        )))
}

impl Sandbox {
    /// `None` if there is no sandbox.
    pub fn of_plan(Analysis { target, plan, .. }: &Analysis) -> Option<Self> {
        let planned = &plan.sandbox;
        let libraries = target.sandboxed.libraries.iter().zip(&planned.libraries);
        let libraries = libraries.map(|(library, own)| Library {
            soname: library.soname.clone(),
            source: Source::new(library.image.path(), library.sha256.clone()),
            gates: own.gates.gates.len(),
            gates_seen: own.gates.gates.iter().filter(|gate| gate.seen).count(),
            gated_branches: own.branches.len(),
        });
        let loans = planned.loans.iter().map(|loan| Loan {
            memory: loan.memory.to_owned(),
            at: (loan
                .at
                .iter()
                .map(|(file, at)| format!("{file}+{:#x}", at.0)))
            .collect(),
            bytes: loan.bytes,
        });
        (!target.sandboxed.is_empty()).then(|| Self {
            libraries: libraries.collect(),
            needed: target.sandboxed.needed.iter().cloned().collect(),
            loans: loans.collect(),
            withheld_sites: planned.withheld_sites,
            doubtful_sites: planned.doubtful_sites,
            closes_stacks: planned.closes_stacks,
        })
    }

    pub fn summary(&self) -> String {
        let names = Vec::from_iter(self.libraries.iter().map(|library| library.soname.as_str()));
        let on_stack = self
            .loans
            .iter()
            .filter(|loan| loan.memory == "stack")
            .count();
        let sites = self.loans.len() - on_stack;
        format!(
            "Sandbox: {}; allocation sites lent: {sites} of {}; variables on the stack: {}",
            names.join(", "),
            sites + self.withheld_sites + self.doubtful_sites,
            if self.closes_stacks {
                on_stack.to_string()
            } else {
                "all".to_owned()
            }
        )
    }

    pub fn tables(&self) -> [Table; 2] {
        let libraries = self.libraries.iter().map(|library| {
            [
                library.soname.clone(),
                format!("{} gates, {} seen", library.gates, library.gates_seen),
                format!("{} branches that may call back", library.gated_branches),
            ]
        });
        let loans = self.loans.iter().map(|loan| {
            let extent = match (loan.memory.as_str(), loan.bytes) {
                (_, Some(bytes)) => format!("{bytes} bytes"),
                ("stack", None) => "to the frame's bottom".to_owned(),
                _ => "each object".to_owned(),
            };
            let at = match loan.at.is_empty() {
                true => "a callback that is the allocator".to_owned(),
                false => loan.at.join(" < "),
            };
            [loan.memory.clone(), extent, at]
        });
        [
            Table::new(
                "Sandboxed libraries",
                ["Library", "Ways in", "Ways out"],
                libraries,
            ),
            Table::new(
                "Lent to the sandbox",
                ["Memory", "Extent", "Function or calls"],
                loans,
            ),
        ]
    }
}
