//! Runs the user's workloads with the input under the tracer.

mod assemble;
mod facts;
mod folder;
mod hardened;
mod hooks;
mod images;
mod keeper;
mod leaks;
mod processes;
mod session;
mod sources;
mod spec;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use harden_elf::{Image, printable};

pub use folder::can_hold_tracer;
pub use hardened::Hardened;
pub(crate) use images::is_system_file;
pub use leaks::{Leak, Leaks, Memory, Share};
pub use processes::end_processes;

use super::config::Writer;
use crate::profile::{Place, Workload};
use crate::{Target, linked, shown};
use assemble::{assemble, overlaps};
use facts::Facts;
use folder::Folder;
use images::Images;
use session::Session;
use spec::Spec;

/// The options `--run`, `--secret` and `--public`.
pub struct Request {
    commands: Vec<String>,
    specs: Vec<Spec>,
}

pub enum Notice<'a> {
    Step(&'a str),
    Warning(&'a str),
}

/// What a first run found for a later one to follow.
#[derive(Default)]
struct Leads {
    values: BTreeSet<Vec<u8>>,
    /// Allocators, with their size argument.
    pools: BTreeMap<Place, u8>,
}

struct Recorder<'a> {
    request: &'a Request,
    images: Images<'a>,
    folder: Folder,
    /// The part of the configuration that never changes.
    fixed: Writer,
    /// The options whose secrets are too long to be found whole, and are never read as files.
    excerpted: BTreeSet<usize>,
    notify: &'a dyn Fn(Notice),
}

impl Request {
    pub fn parse(commands: &[String], secret: &[String], public: &[String]) -> Result<Self> {
        let secret = secret.iter().map(|text| Spec::parse(text, false));
        let specs = secret.chain(public.iter().map(|text| Spec::parse(text, true)));
        let specs = specs.collect::<Result<Vec<_>>>()?;
        ensure!(
            !commands.is_empty(),
            "{}there is no workload to trace; add --run '{{}} ARGUMENTS', where {{}} stands for the \
             program",
            specs
                .first()
                .map_or_else(String::new, |s| s.option() + ": ")
        );
        if let Some(command) = commands.iter().find(|command| !command.contains("{}")) {
            bail!(
                "{}: has no {{}}; write that where the program's path would stand",
                run_option(command)
            );
        }
        Ok(Self {
            commands: commands.to_vec(),
            specs,
        })
    }

    /// The options are the tracer's first sources, and the models' rules are the next.
    fn source_of_values(&self) -> usize {
        self.specs.len() + 1
    }

    fn texts(&self, is_public: bool) -> BTreeSet<String> {
        let specs = self.specs.iter().filter(|spec| spec.is_public == is_public);
        specs.map(|spec| spec.text.clone()).collect()
    }

    /// Looks at the first `count` options.
    fn check_options_read(&self, count: usize, program: &Image, facts: &Facts) -> Result<()> {
        for (number, spec) in self.specs.iter().enumerate().take(count) {
            ensure!(
                spec.is_public || facts.read.contains(&number),
                "{}: was never read by {}; {}",
                spec.option(),
                shown(program.path()),
                spec.advice()
            );
        }
        Ok(())
    }

    fn check_read(&self, target: &Target, facts: &Facts) -> Result<()> {
        self.check_options_read(self.specs.len(), &target.input, facts)?;
        ensure!(
            !self.texts(false).is_empty()
                || !target.sandboxed.is_empty()
                || facts.read.contains(&self.specs.len()),
            "{}: the workloads showed no secret in its own memory; say with --secret where one \
             comes from",
            shown(target.input.path())
        );
        Ok(())
    }

    /// `scratch` is an empty folder in one that [`can_hold_tracer`].
    pub fn record(
        &self,
        target: &Target,
        scratch: &Path,
        notify: &dyn Fn(Notice),
    ) -> Result<Workload> {
        let images = Images::of(target)?;
        let mut recorder = Recorder::new(self, target, &target.input, images, scratch, notify)?;
        let first = recorder.run_first()?;
        self.check_read(target, &first)?;
        let mut workload = recorder.follow_leads(first)?;
        (workload.secrets, workload.public) = (self.texts(false), self.texts(true));
        if !target.sandboxed.is_empty() {
            workload
                .loans
                .finish(target.sandboxed.names(), workload.holders.keys());
        }
        Ok(workload)
    }
}

fn run_option(command: &str) -> String {
    format!("--run '{}'", printable(command))
}

impl Leads {
    fn add_pools(&mut self, facts: &Facts, known_files: usize) {
        let secret = facts
            .workload
            .holders
            .iter()
            .filter(|(_, held)| held.is_secret());
        let secret = Vec::from_iter(secret.map(|(holder, _)| holder));
        for (function, size, arena) in &facts.pools {
            if function.member() <= known_files && secret.iter().any(|held| overlaps(held, arena)) {
                self.pools.entry(*function).or_insert(*size);
            }
        }
    }
}

/// Each run may find values to follow, or a pool for those, or that a pool is none.
const MOST_RUNS: usize = 4;

impl<'a> Recorder<'a> {
    fn new(
        request: &'a Request,
        target: &Target,
        program: &Image,
        images: Images<'a>,
        scratch: &Path,
        notify: &'a dyn Fn(Notice),
    ) -> Result<Self> {
        ensure!(
            program.interpreter().is_some() || linked::is_static(program),
            "{}: is a library, which cannot be run; give the program that loads it",
            shown(program.path())
        );
        let mut fixed = Writer::default();
        images.write(&mut fixed);
        hooks::write(&mut fixed, target, &images, &request.specs)?;
        let folder = Folder::fill(target, program, scratch).with_context(|| {
            format!(
                "{}: cannot set up the tracer; set TMPDIR to another folder",
                shown(scratch)
            )
        })?;
        fixed.entry("launcher", &[], Some(&folder.launcher));
        Ok(Self {
            request,
            images,
            folder,
            fixed,
            excerpted: BTreeSet::new(),
            notify,
        })
    }

    fn configuration(&self, leads: &Leads) -> Vec<u8> {
        let specs = &self.request.specs;
        let mut out = Writer(self.fixed.0.clone());
        for (number, spec) in specs.iter().enumerate() {
            sources::write(&mut out, number, spec, self.excerpted.contains(&number));
        }
        for (&allocator, &size) in &leads.pools {
            hooks::write_pool(&mut out, allocator, size);
        }
        let mut entries = sources::Entries {
            out: &mut out,
            number: self.request.source_of_values(),
            is_public: false,
        };
        leads
            .values
            .iter()
            .for_each(|value| entries.add_value(value));
        out.0
    }

    fn run(&self, leads: &Leads) -> Result<Facts> {
        let configure = || self.configuration(leads);
        let mut session = Session::start(&self.folder, &configure).with_context(|| {
            let at = shown(&self.folder.socket);
            format!("{at}: cannot listen there; set TMPDIR to another folder")
        })?;
        let commands = &self.request.commands;
        for (command, number) in commands.iter().zip(1..) {
            let step = format!("Tracing workload {number} of {}", commands.len());
            (self.notify)(Notice::Step(&step));
            session.run(command).with_context(|| run_option(command))?;
        }
        session.finish()
    }

    /// A long secret that the program does not read may still reach it from a client.
    fn run_first(&mut self) -> Result<Facts> {
        let facts = self.run(&Leads::default())?;
        let specs = self.request.specs.iter().enumerate();
        let unread = specs.filter(|(number, spec)| !spec.is_public && !facts.read.contains(number));
        let long = unread.filter(|(_, spec)| !sources::excerpts(spec).is_empty());
        self.excerpted = long.map(|(number, _)| number).collect();
        if self.excerpted.is_empty() {
            return Ok(facts);
        }
        let step = "Running the workloads again, to look for parts of long secrets";
        (self.notify)(Notice::Step(step));
        self.run(&Leads::default())
    }

    /// Runs the workloads again for as long as that tells more.
    fn follow_leads(&self, mut first: Facts) -> Result<Workload> {
        let mut leads = Leads {
            values: std::mem::take(&mut first.values),
            ..Leads::default()
        };
        leads.add_pools(&first, self.images.0.len());
        let mut ruled_out: BTreeSet<Place> = BTreeSet::new();
        let mut last = None;
        for run in 1..MOST_RUNS {
            let aim = match (leads.values.is_empty(), leads.pools.is_empty()) {
                (true, true) => break,
                (false, _) => "follow secrets from where they enter the program",
                (true, false) => "tell apart the pieces of the program's own allocator",
            };
            (self.notify)(Notice::Step(&format!(
                "Running the workloads again, to {aim}"
            )));
            let facts = match self.run(&leads) {
                Ok(facts) => facts,
                Err(error) => {
                    (self.notify)(Notice::Warning(&format!(
                        "the workloads could not be run again to {aim}, so the profile knows \
                         less; make them repeatable: {error:#}"
                    )));
                    break;
                }
            };
            let followed = leads.pools.clone();
            ruled_out.extend(&facts.no_pools);
            if run == 1 && !leads.values.is_empty() {
                leads.add_pools(&facts, self.images.0.len());
            }
            leads
                .pools
                .retain(|function, _| !ruled_out.contains(function));
            if facts.no_pools.is_empty() {
                last = Some(facts);
            }
            if leads.pools == followed {
                break;
            }
        }
        let Some(last) = last else {
            return assemble(first, &self.images);
        };
        if !leads.values.is_empty() && !last.read.contains(&self.request.source_of_values()) {
            (self.notify)(Notice::Warning(
                "a secret that comes from outside was another in the second run, so copies of it \
                 in other processes may stay unprotected; use the same throw-away secret each time",
            ));
        }
        // What the first run saw in an arena lay in its pieces.
        let is_arena = |holder: &_| last.arenas.iter().any(|arena| overlaps(arena, holder));
        first.workload.holders.retain(|holder, _| !is_arena(holder));
        first.workload.touches.retain(|holder, _| !is_arena(holder));
        // Counts are those of one run.
        first
            .workload
            .costs
            .retain(|call, _| !last.workload.costs.contains_key(call));
        first
            .workload
            .outlets
            .retain(|outlet, _| !last.workload.outlets.contains_key(outlet));
        let mut workload = assemble(last, &self.images)?;
        workload.merge(assemble(first, &self.images)?);
        Ok(workload)
    }
}
