//! The options that describe workloads, for `harden trace` and the main command.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use harden_analysis::Target;
use harden_analysis::profile::Workload;
use harden_analysis::trace::workload::{Notice, Request, can_hold_tracer};

use crate::interrupt;
use crate::loading::Loading;
use crate::progress::Progress;

#[derive(clap::Args)]
#[group(id = "workload")]
pub struct Args {
    /// A shell command to trace, in which {} stands for the program; repeatable
    #[arg(long, value_name = "CMD")]
    run: Vec<String>,
    /// Where secrets come from: file:GLOB, env:NAME, stdin, random, symbol:NAME or
    /// arg:FUNCTION:INDEX:LENGTH; repeatable
    #[arg(long, value_name = "SPEC")]
    secret: Vec<String>,
    /// The same forms, for data that is public although secrets flow into it; repeatable
    #[arg(long, value_name = "SPEC")]
    public: Vec<String>,
}

impl Args {
    pub fn is_empty(&self) -> bool {
        self.run.is_empty() && self.secret.is_empty() && self.public.is_empty()
    }

    /// A library's rules apply only if it is known from the start, so finding one takes a second run.
    pub fn record(
        &self,
        target: &mut Target,
        loading: &Loading,
        progress: &Progress,
    ) -> Result<Workload> {
        let workload = self.record_once(target, progress)?;
        if !loading.add_opened(target, &workload)? {
            return Ok(workload);
        }
        progress
            .step("Running the workloads again, with the models of the libraries that they opened");
        self.record_once(target, progress)
    }

    pub fn request(&self) -> Result<Request> {
        Request::parse(&self.run, &self.secret, &self.public)
    }

    fn record_once(&self, target: &Target, progress: &Progress) -> Result<Workload> {
        let request = self.request()?;
        with_tracer(progress, |scratch, notify| {
            request.record(target, scratch, notify)
        })
    }
}

/// Gives `run` a folder for the tracer, and a way to tell the user of its progress.
pub fn with_tracer<T>(
    progress: &Progress,
    run: impl FnOnce(&Path, &dyn Fn(Notice)) -> Result<T>,
) -> Result<T> {
    let usual = ["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from);
    let parents = [env::temp_dir()].into_iter().chain(usual);
    let scratch = (parents.filter_map(|parent| parent.canonicalize().ok()))
        .filter(|parent| can_hold_tracer(parent))
        .find_map(|parent| interrupt::temporary_folder(&parent).ok())
        .context(
            "no temporary folder can hold the tracer; set TMPDIR to a short, plain path that \
                 everybody may enter and that may hold programs",
        )?;
    run(scratch.path(), &|notice| {
        interrupt::yield_if_interrupted();
        match notice {
            Notice::Step(text) => progress.step(text),
            Notice::Warning(text) => progress.warn(text),
        }
    })
}
