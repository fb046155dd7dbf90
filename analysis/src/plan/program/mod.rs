//! Plans the protection of the secrets that a program's own code handles.

mod closing;
mod code;
mod gates;
mod imports;
mod inferred;
mod opening;
mod permits;
mod pointers;
mod pools;
mod secrets;
mod stores;
mod trace;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use harden_elf::{Image, Vaddr};
use harden_runtime::tables::OwnKind;

pub use code::OwnFile;
pub use gates::OwnGate;
pub use opening::Why;
pub use permits::{OwnFact, OwnPermit};
pub use secrets::{Memory, Secret};

use super::variables::Variables;
use super::{Edge, Warning, abridged, tree};
use crate::profile::workload::Touch;
use crate::profile::{Place, Workload};
use crate::violations::{Domain, Log, Violation};
use crate::{C_LIBRARY, Target};
use code::{Code, Source, libc};
use opening::Opening;
use pointers::Pointers;
use secrets::Secrets;
use trace::Trace;

#[derive(Default)]
pub struct Program {
    /// The input first. In a [`Place`] they count on from the members. None, if there is no plan.
    pub files: Vec<OwnFile>,
    /// For each of them.
    pub variables: Vec<Variables>,
    pub gates: Vec<OwnGate>,
    pub edges: Vec<Edge>,
    pub permits: Vec<OwnPermit>,
    pub environment: Vec<String>,
    pub reads_secret_input: bool,
    pub secrets: Vec<Secret>,
    /// The functions that may run with the domain open.
    pub inside: BTreeSet<Place>,
    pub warnings: Vec<Warning>,
    pub(super) followed_imports: BTreeSet<(usize, String)>,
}

/// A logged access by own code counts as a traced one.
fn touch_of(code: &Code, violation: &Violation) -> Option<Touch> {
    let calls = violation.calls.iter().enumerate();
    let mut own = calls
        .filter(|(_, at)| at.0 != C_LIBRARY)
        .map(|(depth, at)| {
            let named = code.files.iter().position(|file| file.name == at.0);
            let index = if at.0.is_empty() { 0 } else { named? };
            let place = Place::new(code.first + index, Vaddr(at.1));
            match depth {
                0 => code.owner(place).and(Some(place)),
                _ => code.call_before(place),
            }
        });
    let first = own
        .next()?
        .filter(|_| violation.domain == Domain::Connection)?;
    Some([first].into_iter().chain(own.map_while(|at| at)).collect())
}

/// Whether a line of standard input is read into a secret object.
fn reads_line_into_secret(code: &Code, pointers: &Pointers) -> bool {
    code.routines.iter().any(|(&entry, routine)| {
        let image = &code.file(entry).image;
        let is_input = |at| {
            let Some(&Source::Global(word)) = routine.notes.sources.get(&at) else {
                return false;
            };
            let mut symbols = image.dynamic_symbols().iter();
            symbols.any(|symbol| symbol.name == "stdin" && symbol.value.0 == word)
        };
        routine.calls.iter().any(|call| {
            call.callee
                .name()
                .is_some_and(|name| libc::is_named(name, "fgets"))
                && pointers.is_object(entry, call.arguments[0])
                && call.arguments[2..4]
                    .iter()
                    .flat_map(|v| v.sources())
                    .any(is_input)
        })
    })
}

/// For the functions that run inside only because secrets are masked.
fn widened(code: &Code, functions: Vec<Place>) -> Vec<Warning> {
    let in_files = functions.chunk_by(|a, b| a.member() == b.member());
    let warn = |entries: &[Place]| {
        let addresses = entries.iter().map(|at| at.address().to_string());
        Warning::new(
            &code.file(entries[0]).name,
            format!(
                "masking makes more functions run with the domain open, so a bug in one can read \
                 secrets: {}; keep short secret values out of functions that parse input",
                abridged(addresses)
            ),
        )
    };
    in_files.map(warn).collect()
}

impl Program {
    /// Takes from `log` the violations that it meets. `library_tree` picks the libraries' objects.
    pub fn plan(
        target: &Target,
        workload: Option<&Workload>,
        library_tree: &[Edge],
        log: &mut Log,
        is_masked: bool,
    ) -> Result<Self> {
        let hands_over =
            |image| inferred::hands_over_secrets(target, image) && !target.is_excluded(image);
        let modules: Vec<_> = target
            .modules
            .iter()
            .filter(|image| hands_over(image))
            .collect();
        let may_have_secrets =
            workload.is_some() || hands_over(&target.input) || !modules.is_empty();
        if !may_have_secrets || target.member_index(&target.input).is_some() {
            return Ok(Self::default());
        }
        let (is_traced, none) = (workload.is_some(), Workload::default());
        let workload = workload.unwrap_or(&none);
        let is_library = |file: usize| {
            (target.members.iter()).any(|member| member.sha256 == workload.files[file].sha256)
        };
        let for_masking = is_masked.then(|| workload.for_masking(is_library));
        let (unmasked, workload) = (workload, for_masking.as_ref().unwrap_or(workload));
        let (mut files, numbers) = trace::own_files(target, workload, is_masked)?;
        for module in modules {
            if !files
                .iter()
                .any(|file| file.image.bytes() == module.bytes())
            {
                files.push(OwnFile::new(module.clone(), true)?);
            }
        }
        let code = Code::analyse(target, files);
        let find_secrets = |workload| {
            let trace = Trace::new(workload, numbers.clone(), &code);
            let mut secrets = Secrets::of_trace(target, &code, &trace, library_tree);
            inferred::add(target, &code, &mut secrets);
            secrets.move_variables(&code, &trace);
            secrets.find_touches(&code, &trace, library_tree);
            (trace, secrets)
        };
        let (trace, mut secrets) = find_secrets(workload);
        let mut without_masks = (is_masked && is_traced).then(|| find_secrets(unmasked));
        if is_masked {
            // Only code that runs inside is masked, so a value in a register needs the domain too.
            let handlers = workload.handlers.iter().map(|touch| trace.touch(touch));
            (secrets.touches).extend(handlers.filter(|touch| !touch.is_empty()));
        }
        if secrets.listed.is_empty() && secrets.touches.is_empty() {
            return Ok(Self::default());
        }
        log.violations.retain(|violation| {
            let touch = touch_of(&code, violation);
            // Without a workload, the input gets the narrower gates of `logged.rs`.
            let touch = touch.filter(|touch| is_traced || touch[0].member() > code.first);
            if let Some((_, secrets)) = &mut without_masks {
                secrets.touches.extend(touch.clone());
            }
            touch.map(|touch| secrets.touches.insert(touch)).is_none()
        });
        let mut program = Self::with_gates(target, &code, &trace, &secrets);
        if let Some((trace, secrets)) = without_masks {
            let narrower = Self::with_gates(target, &code, &trace, &secrets);
            let added = program.inside.difference(&narrower.inside);
            program
                .warnings
                .extend(widened(&code, added.copied().collect()));
        }
        program.followed_imports = imports::followed(target, &code, &trace, &secrets);
        program.variables = secrets.variables;
        program.files = code.files;
        Ok(program)
    }

    /// Whether a workload showed where the secrets of a file's import lie, and they are protected.
    pub fn follows(&self, image: &Image, import: &str) -> bool {
        (self.followed_imports.iter())
            .any(|(file, name)| name == import && self.files[*file].image.bytes() == image.bytes())
    }

    /// For a plan without a workload that could not be made or carried out.
    pub(super) fn not_inferred(target: &Target, cause: &anyhow::Error) -> Warning {
        Warning::new(
            super::warnings::file_name(&target.input),
            format!(
                "the secrets that it hands to its libraries stay in ordinary memory: {cause:#}"
            ),
        )
    }

    fn with_gates(target: &Target, code: &Code, trace: &Trace, secrets: &Secrets) -> Self {
        let pointers = Pointers::follow(code, secrets, trace);
        let opening = Opening::plan(code, trace, &pointers, secrets);
        let closing = closing::plan(code, trace, &pointers, secrets, &opening);
        let has_objects = (secrets.listed.iter()).any(|secret| secret.memory != Memory::Frame);
        let escapes = has_objects || pointers.any_escapes();
        let gates = gates::plan(code, &pointers, secrets, (&opening, &closing), escapes);
        let closes = gates.iter().any(|gate| gate.call.kind == OwnKind::Closes);
        let rules = secrets
            .rules
            .iter()
            .map(|rule| rule.iter().copied().map(Some).collect());
        let frame_rule = |at: Option<Place>| secrets::frame_rule(target, code, at?);
        let warn = |&entry: &Place| {
            Warning::new(
                &code.file(entry).name,
                format!(
                    "the function at {} handles secrets and passes values in ways that no gate can, so \
                 calling it through a pointer is a violation",
                    entry.address()
                ),
            )
        };
        let warn_of_pool = |&entry: &Place| {
            Warning::new(
                &code.file(entry).name,
                format!(
                    "the allocator at {} has secrets in blocks that are protected whole; with other \
                 inputs they may land in another block, and public pieces in a protected one are \
                 slow, so check with `harden scan` and stage with --on-violation log",
                    entry.address()
                ),
            )
        };
        let of_pools = secrets.shared_pools.whole.iter().map(warn_of_pool);
        let of_store = secrets.store.warning(code);
        Self {
            edges: tree::join(
                BTreeMap::new(),
                &rules.collect(),
                &BTreeSet::new(),
                &frame_rule,
            ),
            permits: match escapes || closes {
                true => permits::plan(code, trace, &pointers, secrets),
                false => Vec::new(),
            },
            environment: secrets.environment.iter().cloned().collect(),
            reads_secret_input: secrets.reads_secret_input
                || reads_line_into_secret(code, &pointers),
            secrets: secrets.listed.iter().cloned().collect(),
            warnings: opening
                .unreachable
                .iter()
                .map(warn)
                .chain(of_pools)
                .chain(of_store)
                .collect(),
            inside: closing.inside,
            gates,
            ..Self::default()
        }
    }
}
