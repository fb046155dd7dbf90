//! Runs a model's driver under the tracer, against the very libraries that a program loads.

mod cache;
mod config;
mod needs;
mod records;
mod workspace;

use std::fs;
use std::num::NonZero;
use std::path::Path;
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, ensure};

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

/// Refuses a profile that was made for other files than the target's.
pub fn check_images(target: &Target, profile: &Profile) -> Result<()> {
    let ours = traced_images(target);
    let changed = (0..ours.len()).find(|&index| profile.images.get(index) != ours.get(index));
    ensure!(
        profile.images == ours,
        "was recorded with another build of {}; leave it out, and harden traces this one",
        shown(target.members[changed.unwrap_or(0)].image.path())
    );
    Ok(())
}

/// Traces every workload in the empty folder `scratch`, and calls `finished` after each.
pub fn trace(target: &Target, scratch: &Path, finished: &(dyn Fn() + Sync)) -> Result<Profile> {
    let workspace = Workspace::create(target, scratch)?;
    workspace.prepare()?;

    let workloads = &target.model.driver.workloads;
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
