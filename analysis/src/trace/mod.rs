//! Runs a model's driver under the tracer, against the very libraries that a program loads.

mod cache;
mod config;
mod needs;
mod records;
mod rules;
mod system;
pub mod workload;
mod workspace;

use std::fs;
use std::num::NonZero;
use std::path::Path;
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, bail, ensure};

pub use cache::Cache;

use crate::profile::TracedImage;
use crate::{Profile, Target, shown};
use workspace::Workspace;

/// Each traced workload takes a few hundred megabytes.
const MOST_AT_ONCE: usize = 3;

fn traced_images(target: &Target) -> Vec<TracedImage> {
    let describe = |member: &crate::Member| TracedImage {
        soname: member.soname.clone(),
        sha256: member.sha256.clone(),
    };
    target.members.iter().map(describe).collect()
}

/// Which of the target's models a profile serves. One that was made for other files is refused.
pub fn model_for(target: &Target, profile: &Profile) -> Result<usize> {
    let is_traced = |soname: &String| profile.images.iter().any(|image| image.soname == *soname);
    let mut models = target.models.iter();
    let Some(model) = models.position(|model| model.libraries.iter().any(is_traced)) else {
        let names: Vec<&str> = profile.images.iter().map(|i| i.soname.as_str()).collect();
        bail!(
            "was recorded with {}, which is not among the protected libraries; leave it out",
            harden_elf::printable(&names.join(" and "))
        );
    };
    let members = target.members_of(model);
    let ours = &traced_images(target)[members.clone()];
    let changed = (0..ours.len()).find(|&index| profile.images.get(index) != ours.get(index));
    ensure!(
        profile.images == ours,
        "was recorded with another build of {}; leave it out, and harden traces this one",
        shown(target.members[members][changed.unwrap_or(0)].image.path())
    );
    Ok(model)
}

/// Takes a target with one model, as [`Target::alone`] makes it.
/// Traces every workload in the empty folder `scratch`, and calls `finished` after each.
pub fn trace(target: &Target, scratch: &Path, finished: &(dyn Fn() + Sync)) -> Result<Profile> {
    let workspace = Workspace::create(target, scratch)?;
    workspace.prepare()?;

    let workloads = &target.models[0].driver.workloads;
    let waiting = Mutex::new(workloads.iter());
    let next = || waiting.lock().expect("the lock guards no panic").next();
    let work = || -> Result<()> {
        while let Some(workload) = next() {
            workspace.trace(workload)?;
            finished();
        }
        Ok(())
    };
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    thread::scope(|scope| {
        let workers: Vec<_> = (0..cores.min(MOST_AT_ONCE))
            .map(|_| scope.spawn(work))
            .collect();
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().expect("workers return their errors"))
    })?;

    let mut reader = records::Reader::new(traced_images(target));
    for file in fs::read_dir(workspace.traces())? {
        reader
            .add(&fs::read_to_string(file?.path())?)
            .context("the tracer's output is damaged; check the free disk space")?;
    }
    Ok(reader.finish(target))
}
