//! What is protected and why: the result of the main command and of `show`, and the manifest that
//! is kept with an output. `docs/commands.md` describes the fields.

mod domains;
mod file;
mod html;
mod keyed;
mod libraries;
mod masking;
mod names;
mod program;
mod sandbox;
mod table;
mod text;
mod wording;

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use harden_analysis::plan::{Warning, file_name};
use harden_analysis::shown;
use harden_rewriter::domain::{Output, Settings};
use serde::{Deserialize, Serialize};

use crate::analyse::Analysis;
use domains::{Domains, Files};
pub use file::ReportFile;
use keyed::Keyed;
use libraries::{Allocation, Library};
use masking::Masking;
pub use names::Names;
use sandbox::Sandbox;
use table::Table;

pub const MANIFEST: &str = "harden.json";
const SCHEMA: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Report {
    schema: u32,
    /// `plan` for a stock file, `output` for a hardened one.
    kind: String,
    harden_version: String,
    #[serde(default)]
    pub options: Vec<String>,
    /// What the paths of sources start with, if they were in an unpacked package or image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sysroot: Option<String>,
    input: Source,
    domain: String,
    #[serde(default)]
    models: Vec<String>,
    /// `abort` or `log`.
    on_violation: String,
    /// `mprotect`, if the output can run without protection keys.
    #[serde(default)]
    fallback: Option<String>,
    #[serde(default)]
    lockdown: bool,
    #[serde(flatten)]
    domains: Domains,
    libraries: Vec<Library>,
    allocations: Vec<Allocation>,
    stream_buffers: bool,
    #[serde(default)]
    program: program::Program,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    mask: Option<Masking>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    sandbox: Option<Sandbox>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    keyed_heap: Option<Keyed>,
    removed_sequences: Vec<Removed>,
    warnings: Vec<Warning>,
    #[serde(default)]
    files: Vec<crate::bundle::Written>,
}

#[derive(Serialize, Deserialize)]
struct Source {
    path: String,
    sha256: String,
}

#[derive(Serialize, Deserialize)]
struct Removed {
    file: String,
    vaddr: u64,
    kind: String,
    class: String,
    remedy: String,
}

impl Source {
    fn new(path: &Path, sha256: String) -> Self {
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        Self {
            path: path.to_string_lossy().into_owned(),
            sha256,
        }
    }
}

impl Report {
    pub fn of_plan(analysis: &Analysis) -> Self {
        let Analysis { target, plan, .. } = analysis;
        let members = target.members.iter().enumerate();
        let sites = plan.heap.sites.iter();
        let files = Files::of(analysis);
        let program = program::Program::new(analysis, &files);
        let about_secrets = program
            .warnings()
            .map(|text| Warning::new(file_name(&target.input), text));
        let about_secrets: Vec<Warning> = about_secrets.collect();
        Self {
            schema: SCHEMA,
            kind: "plan".to_owned(),
            harden_version: env!("CARGO_PKG_VERSION").to_owned(),
            options: Vec::new(),
            sysroot: None,
            input: Source::new(
                target.input.path(),
                harden_analysis::digest(target.input.bytes()),
            ),
            domain: target.domain().to_owned(),
            models: target.models.iter().map(|m| m.name.clone()).collect(),
            on_violation: "abort".to_owned(),
            fallback: None,
            lockdown: false,
            domains: Domains::new(analysis, &files),
            libraries: members
                .map(|(i, member)| Library::new(analysis, i, member))
                .collect(),
            allocations: sites
                .map(|site| Allocation::new(analysis, &files, site))
                .collect(),
            stream_buffers: plan.heap.protect_streams,
            program,
            mask: Masking::of_plan(analysis, &files),
            sandbox: Sandbox::of_plan(analysis),
            keyed_heap: Keyed::of_plan(analysis),
            removed_sequences: Vec::new(),
            warnings: [plan.warnings.clone(), about_secrets].concat(),
            files: Vec::new(),
        }
    }

    pub fn of_outputs(
        analysis: &Analysis,
        outputs: &[Output],
        log: Option<&Path>,
        settings: &Settings,
    ) -> Self {
        let input = file_name(&analysis.target.input);
        let removed = outputs.iter().flat_map(|output| {
            output.fixes.iter().map(|fix| Removed {
                file: output.name.as_ref().unwrap_or(&input).clone(),
                vaddr: fix.vaddr.0,
                kind: fix.kind.to_string(),
                class: fix.class.to_string(),
                remedy: fix.remedy.to_string(),
            })
        });
        let mut report = Self {
            kind: "output".to_owned(),
            fallback: settings.falls_back.then(|| "mprotect".to_owned()),
            lockdown: settings.locks_down,
            removed_sequences: removed.collect(),
            files: outputs.iter().map(crate::bundle::Written::of).collect(),
            ..Self::of_plan(analysis)
        };
        if let Some(mask) = &mut report.mask {
            mask.add_files(outputs, &input);
        }
        report
            .warnings
            .extend(outputs.iter().filter_map(sandbox::ungated));
        if let Some(keyed) = &mut report.keyed_heap {
            keyed.add_files(outputs, &input);
            report.warnings.extend(keyed.warnings());
        }
        if let Some(log) = log {
            report.on_violation = "log".to_owned();
            report.warnings.push(Warning::new(
                log.to_string_lossy(),
                "violations are logged here and then allowed, so the output protects nothing; \
                       use it only for staging",
            ));
        }
        report
    }

    /// Each stock file's name in a log, its path and its hash.
    pub fn sources(&self) -> impl Iterator<Item = (&str, &Path, &str)> {
        let libraries = self
            .libraries
            .iter()
            .map(|l| (l.soname.as_str(), &l.source));
        let own = self
            .program
            .files
            .iter()
            .map(|f| (f.name.as_str(), &f.source));
        let sandboxed = self.sandbox.iter().flat_map(|sandbox| &sandbox.libraries);
        let sandboxed = sandboxed.map(|l| (l.soname.as_str(), &l.source));
        let checked = self.keyed_heap.iter().flat_map(|keyed| &keyed.libraries);
        let checked = checked.map(|l| (l.soname.as_str(), &l.source));
        (libraries
            .chain(own)
            .chain(sandboxed)
            .chain(checked)
            .chain([("", &self.input)]))
        .map(|(name, source)| (name, Path::new(&source.path), source.sha256.as_str()))
    }

    /// Reads the manifest in an output's folder of libraries.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(MANIFEST);
        let read = || -> Result<Self> {
            let bytes = std::fs::read(&path).map_err(|error| {
                anyhow!("{error}; keep the folder of libraries beside the hardened file, or at its --libs-path")
            })?;
            let damaged = |error| anyhow!("is damaged ({error}); harden the original again");
            let fields: serde_json::Value = serde_json::from_slice(&bytes).map_err(damaged)?;
            ensure!(
                fields["schema"] == SCHEMA,
                "has schema {}, and this version reads {SCHEMA}; upgrade harden",
                fields["schema"]
            );
            serde_json::from_value(fields).map_err(damaged)
        };
        read().with_context(|| shown(&path))
    }
}
