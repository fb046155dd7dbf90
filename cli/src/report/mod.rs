//! What is protected and why: the result of the main command and of `show`, and the manifest that
//! is kept with an output. `docs/commands.md` describes the fields.

mod domains;
mod file;
mod html;
mod keyed;
mod masking;
mod names;
mod program;
mod sandbox;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use harden_analysis::plan::{Reason, Site, Warning};
use harden_analysis::profile::{Access, Place, Tags};
use harden_analysis::violations::Domain;
use harden_analysis::{Member, shown};
use harden_rewriter::domain::{Output, Settings};
use serde::{Deserialize, Serialize};

use crate::analyse::Analysis;
use domains::{Domains, Files};
pub use file::ReportFile;
use keyed::Keyed;
use masking::Masking;
pub use names::Names;
use sandbox::Sandbox;

pub const MANIFEST: &str = "harden.json";
const SCHEMA: u32 = 1;

/// A title, the heads and the rows.
type Table = (&'static str, [&'static str; 3], Vec<[String; 3]>);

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
struct Library {
    soname: String,
    source: Source,
    functions: usize,
    functions_seen: usize,
    functions_with_secret_frames: usize,
    secret_loads: usize,
    secret_stores: usize,
    gates: usize,
    gates_seen: usize,
    /// The functions that have those gates, by why code outside can reach them.
    entries: BTreeMap<String, BTreeSet<u64>>,
    calls_bound_directly: usize,
    protected_global_pages: usize,
}

#[derive(Serialize, Deserialize)]
struct Allocation {
    library: String,
    vaddr: u64,
    /// The function that holds the call if it is exported, or else the export before it.
    near: Option<String>,
    reason: Reason,
    /// The inner of the heaps that its objects may go to.
    heap: Domain,
    /// Chains that held long-term secrets, and that a protocol library touches.
    chains_left_in_connection: usize,
    long_term: bool,
    connection: bool,
    always: bool,
    protected_chains: usize,
    unprotected_chains: usize,
}

#[derive(Serialize, Deserialize)]
struct Removed {
    file: String,
    vaddr: u64,
    kind: String,
    class: String,
    remedy: String,
}

/// The first few, and how many more there are.
fn abridged(all: impl ExactSizeIterator<Item = String>) -> String {
    const SHOWN: usize = 8;
    let rest = (all.len() > SHOWN).then(|| format!("{} more", all.len() - SHOWN));
    Vec::from_iter(all.take(SHOWN).chain(rest)).join(", ")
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

impl Library {
    fn new(analysis: &Analysis, index: usize, member: &Member) -> Self {
        let Analysis {
            target,
            profile,
            plan,
            ..
        } = analysis;
        let is_own = |place: &&Place| place.member() == index;
        let functions = |places: &mut dyn Iterator<Item = &Place>| {
            let entries = places
                .filter(is_own)
                .filter_map(|&at| target.function_of(at));
            entries.collect::<BTreeSet<_>>().len()
        };
        let with = |tags: fn(&Access) -> Tags| {
            let accesses = profile.accesses.iter();
            accesses.filter_map(move |(at, access)| tags(access).any().then_some(at))
        };
        let own = &plan.members[index];
        let exported: BTreeSet<u64> = own.gates.symbols.iter().map(|symbol| symbol.1.0).collect();
        let mut entries: BTreeMap<String, BTreeSet<u64>> = BTreeMap::new();
        for gate in &own.gates.gates {
            let reason = if exported.contains(&gate.entry.0) {
                "exported"
            } else {
                "address_taken"
            };
            entries
                .entry(reason.to_owned())
                .or_default()
                .insert(gate.entry.0);
        }
        Self {
            soname: member.soname.clone(),
            source: Source::new(member.image.path(), member.sha256.clone()),
            functions: member.cfg.functions().len(),
            functions_seen: functions(&mut profile.blocks.keys()),
            functions_with_secret_frames: functions(&mut with(|access| access.frame)),
            secret_loads: with(|access| access.loaded).filter(is_own).count(),
            secret_stores: with(|access| access.stored).filter(is_own).count(),
            gates: own.gates.gates.len(),
            gates_seen: own.gates.gates.iter().filter(|gate| gate.seen).count(),
            entries,
            calls_bound_directly: own.bindings.len(),
            protected_global_pages: plan.globals.pages.iter().filter(is_own).count(),
        }
    }
}

impl Allocation {
    fn new(analysis: &Analysis, files: &Files, site: &Site) -> Self {
        let spot = files.spot(site.place);
        let needs = analysis.profile.needs.sites.get(&site.place);
        Self {
            library: spot.file,
            vaddr: spot.vaddr,
            near: spot.near,
            heap: match analysis.plan.long_term.sites.contains(&site.place) {
                true => Domain::LongTerm,
                false => Domain::Connection,
            },
            chains_left_in_connection: needs.map_or(0, |needs| needs.shared_chains),
            reason: site.reason,
            long_term: site.tags.long_term(),
            connection: site.tags.connection(),
            always: site.always,
            protected_chains: site.protected_chains,
            unprotected_chains: site.unprotected_chains,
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
        let about_secrets = program.warnings().map(|text| Warning {
            file: files.spot_in(None, Default::default()).file,
            imports: Vec::new(),
            text,
        });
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
        let input = analysis.target.input.path().file_name().unwrap_or_default();
        let removed = outputs.iter().flat_map(|output| {
            output.fixes.iter().map(|fix| Removed {
                file: (output.name.clone()).unwrap_or_else(|| input.to_string_lossy().into_owned()),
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
            mask.add_files(outputs, &input.to_string_lossy());
        }
        report
            .warnings
            .extend(outputs.iter().filter_map(sandbox::ungated));
        if let Some(keyed) = &mut report.keyed_heap {
            keyed.add_files(outputs, &input.to_string_lossy());
            report.warnings.extend(keyed.warnings());
        }
        if let Some(log) = log {
            report.on_violation = "log".to_owned();
            report.warnings.push(Warning {
                file: log.to_string_lossy().into_owned(),
                imports: Vec::new(),
                text:
                    "violations are logged here and then allowed, so the output protects nothing; \
                       use it only for staging"
                        .to_owned(),
            });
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
