//! Plans `--sandbox`: the gates of its libraries, and what of the program's memory they are lent.

mod branches;
mod chains;
mod entries;
mod files;
mod frames;
mod secrets;

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use harden_elf::{Vaddr, printable};
use harden_runtime::sandbox::{Entry, Facts, Fate, Variable};

use super::{Gates, Program, Warning};
use crate::profile::workload::Holder;
use crate::profile::{Place, Workload};
use crate::violations::Log;
use crate::{Member, Target};
use files::Files;

pub struct Library {
    pub gates: Gates,
    /// For each of the gates: what it follows, and how many bytes of the stack it takes.
    pub entries: Vec<(Entry, u16)>,
    /// The indirect calls and jumps that may lead to the program.
    pub branches: Vec<Vaddr>,
    /// An import leads there, so it must not be bound lazily, past the gate.
    pub imports_from_program: bool,
}

/// Something that is lent, for reports.
pub struct Loan {
    /// `heap`, `mapping` or `stack`.
    pub memory: &'static str,
    /// The calls that allocate it, or the function that has it in its frame.
    pub at: Vec<(String, Vaddr)>,
    /// On the stack, unless it has no fixed size.
    pub bytes: Option<u32>,
}

#[derive(Default)]
pub struct Sandbox {
    /// In the order of the target's.
    pub libraries: Vec<Library>,
    pub facts: Facts,
    pub variables: Vec<Variable>,
    pub closes_stacks: bool,
    pub closes_mappings: bool,
    pub loans: Vec<Loan>,
    /// How many traced sites are closed for good, and how many until one of their objects is handed over.
    pub withheld_sites: usize,
    pub doubtful_sites: usize,
    pub warnings: Vec<Warning>,
}

fn traced<'a>(target: &Target, workload: Option<&'a Workload>) -> Result<&'a Workload> {
    let names = target.sandboxed.names();
    let options = printable(&format!("--sandbox {}", names.join(" --sandbox ")));
    let Some(workload) = workload else {
        bail!(
            "{options}: a trace must show what it is lent; add --run '{{}} ARGUMENTS' with work \
             that uses the library, or a --profile that was traced with the same option"
        );
    };
    ensure!(
        workload.loans.sandboxed.contains(&names),
        "{options}: no profile was traced with just these libraries in the sandbox; give the same \
         options to `harden trace`"
    );
    Ok(workload)
}

fn imports(library: &Member, names: &[&str]) -> Vec<String> {
    let symbols = library.image.dynamic_symbols().iter();
    let found = symbols.filter(|s| !s.defined && names.contains(&s.name.as_str()));
    found.map(|symbol| symbol.name.clone()).collect()
}

impl Sandbox {
    pub fn plan(
        target: &Target,
        workload: Option<&Workload>,
        program: &Program,
        log: &Log,
    ) -> Result<Self> {
        if target.sandboxed.is_empty() {
            return Ok(Self::default());
        }
        let workload = traced(target, workload)?;
        let files = Files::new(target, workload)?;
        let mut plan = Self {
            closes_stacks: true,
            closes_mappings: true,
            ..Self::default()
        };
        for library in &target.sandboxed.libraries {
            let (gates, entries) = entries::plan(library, &files)?;
            let (branches, imports_from_program) = branches::find(target, library);
            plan.warn_of_library(library, &gates);
            plan.libraries.push(Library {
                gates,
                entries,
                branches,
                imports_from_program,
            });
        }
        let (mut chains, mut frames) = (Vec::new(), BTreeSet::new());
        for loan in &log.loans {
            let places = loan.calls.iter().skip(1).map_while(|at| files.place(at));
            let places: Vec<Place> = places.collect();
            match (loan.memory.as_str(), places.first()) {
                ("heap", _) if places.len() + 1 == loan.calls.len() => chains.push(places),
                ("stack", Some(at)) => drop(frames.insert(at.call())),
                ("other", _) => plan.closes_mappings = false,
                _ => plan.warn(
                    "--profile",
                    "the log names code that no workload ran, so that loan is left out; add a \
                     workload that loads it",
                ),
            }
        }
        plan.add_sites(&files, chains);
        let frames = frames::plan(&files, frames);
        plan.add_frames(&files, &frames);
        plan.warnings
            .extend(secrets::check(target, &files, program, &frames)?);
        files.add_calls(&mut plan.facts);
        entries::add_callers(target, &files, &plan.libraries, &mut plan.facts);
        plan.warn_of_openings(target, &files);
        Ok(plan)
    }

    fn add_sites(&mut self, files: &Files, logged: Vec<Vec<Place>>) {
        let loans = &files.workload.loans;
        let is_mapping = |prefix: &[Place]| {
            (loans.lent.iter()).any(
                |holder| matches!(holder, Holder::Mapping { calls } if calls.starts_with(prefix)),
            )
        };
        for (prefix, fate) in chains::decide(files, logged) {
            let places = prefix.iter().map(|at| at.map_or(0, |at| files.key(at)));
            self.facts.chain(places, fate);
            let calls = Vec::from_iter(prefix.into_iter().flatten());
            match fate {
                Fate::Undecided => {}
                Fate::Withheld => self.withheld_sites += 1,
                Fate::Doubtful => self.doubtful_sites += 1,
                Fate::Lent => self.loans.push(Loan {
                    memory: if !calls.is_empty() && is_mapping(&calls) {
                        "mapping"
                    } else {
                        "heap"
                    },
                    at: calls.iter().map(|&at| files.named(at)).collect(),
                    bytes: None,
                }),
            }
        }
    }

    fn add_frames(&mut self, files: &Files, frames: &[frames::Frame]) {
        for frame in frames {
            for bytes in &frame.variables {
                self.loans.push(Loan {
                    memory: "stack",
                    at: vec![files.named(frame.entry)],
                    bytes: (bytes.start != i32::MIN).then(|| bytes.end.abs_diff(bytes.start)),
                });
            }
            for code in &frame.code {
                self.variables
                    .extend(frame.variables.iter().map(|bytes| Variable {
                        file: files.identity(frame.entry.member()),
                        code: code.start.0..code.end.0,
                        bytes: bytes.clone(),
                    }));
            }
        }
    }

    fn warn(&mut self, file: &str, text: &str) {
        self.warn_of_imports(file, Vec::new(), text);
    }

    fn warn_of_imports(&mut self, file: &str, imports: Vec<String>, text: &str) {
        self.warnings.push(Warning {
            file: file.to_owned(),
            imports,
            text: text.to_owned(),
        });
    }

    fn warn_of_library(&mut self, library: &Member, gates: &Gates) {
        let is_export = |entry| gates.symbols.iter().any(|symbol| symbol.1 == entry);
        if !gates.gates.iter().any(|g| g.seen && is_export(g.entry)) {
            self.warn(
                &library.soname,
                "no workload called it, so it is lent nothing, and a call with a pointer will be \
                 a violation; give a --run that uses it",
            );
        }
        let opens = imports(library, &["dlopen", "dlmopen"]);
        if !opens.is_empty() {
            let text = "what it opens is outside the sandbox, and runs with the program's rights";
            self.warn_of_imports(&library.soname, opens, text);
        }
    }

    fn warn_of_openings(&mut self, target: &Target, files: &Files) {
        let input = super::warnings::file_name(&target.input);
        let starts_threads = |image: &harden_elf::Image| {
            let mut symbols = image.dynamic_symbols().iter();
            let starters = ["pthread_create", "thrd_create"];
            symbols.any(|s| !s.defined && starters.contains(&s.name.as_str()))
        };
        if let Some(&shared) = files.workload.loans.shared_frames.first() {
            let (file, at) = files.named(shared);
            self.closes_stacks = false;
            self.variables.clear();
            self.loans.retain(|loan| loan.memory != "stack");
            let text = format!(
                "the function at {at} lends its frame to another thread, so all stacks stay open \
                 to the sandbox; the heap is closed"
            );
            self.warn(&file, &text);
        } else if !self.variables.is_empty() && target.images().any(starts_threads) {
            self.warn(
                &input,
                "it lends variables on its stack; once it has a second thread, the sandbox can \
                 reach the rest of their pages too",
            );
        }
        if !self.closes_mappings {
            self.warn(
                &input,
                "the log has an access to neither the heap nor the thread's stack, so all \
                 mappings stay open to the sandbox; add a workload that makes that access",
            );
        }
    }
}
