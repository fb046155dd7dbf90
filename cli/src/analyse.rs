//! From an input to its plan, for the main command and for `show`.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, anyhow, ensure};
use harden_analysis::trace::{self, Cache};
use harden_analysis::{Model, Plan, Profile, Target, shown};
use harden_elf::{Image, printable};
use tempfile::TempDir;

use crate::interrupt;
use crate::progress::Progress;

pub struct Analysis {
    pub target: Target,
    pub profile: Profile,
    pub plan: Plan,
}

pub fn analyse(input: Image, model_files: &[PathBuf], progress: &Progress) -> Result<Analysis> {
    ensure!(
        !input.needed().is_empty() || input.soname().is_some(),
        "{}: nothing to protect: it is statically linked; use a build that loads its crypto \
         library dynamically, since this version has no --secret and --run for a program's own \
         secrets",
        shown(input.path())
    );
    let models = model_files.iter().map(|path| Model::open(path));
    let models = models.chain(Model::built_in().into_iter().map(Ok));
    let target = Target::load(input, models.collect::<Result<_>>()?)?;
    let profile = find_profile(&target, progress)?;
    let plan = Plan::make(&target, &profile)?;
    Ok(Analysis {
        target,
        profile,
        plan,
    })
}

fn scratch_folder(parent: &Path) -> Result<TempDir> {
    // The tracer knows libraries by their paths in /proc/self/maps, which escapes this character.
    let real = parent.canonicalize()?;
    ensure!(
        !real.as_os_str().as_encoded_bytes().contains(&b'\n'),
        "its path holds a line break"
    );
    Ok(interrupt::temporary_folder(parent)?)
}

fn find_profile(target: &Target, progress: &Progress) -> Result<Profile> {
    let uncached = |error| {
        progress.warn(&format!(
            "the profile cannot be cached ({error}); set XDG_CACHE_HOME to a writable folder"
        ));
    };
    let cache = Cache::open().map_err(uncached).ok();
    if let Some(profile) = cache.as_ref().and_then(|cache| cache.find(target)) {
        return Ok(profile);
    }

    let temporary = std::env::temp_dir();
    let scratch = (cache.as_ref())
        .and_then(|cache| scratch_folder(cache.folder()).ok())
        .map_or_else(|| scratch_folder(&temporary), Ok)
        .map_err(|cause| {
            let at = shown(&temporary);
            anyhow!("{at}: cannot trace there ({cause}); set TMPDIR to another folder")
        })?;
    let name = printable(&target.model.name);
    let total = target.model.driver.workloads.len();
    let done = AtomicUsize::new(0);
    progress.step(&format!(
        "Tracing {name}, once for these library files: 0 of {total} workloads"
    ));
    let profile = trace::trace(target, scratch.path(), &|| {
        let done = done.fetch_add(1, Ordering::Relaxed) + 1;
        progress.step(&format!("Tracing {name}: {done} of {total} workloads"));
    })?;
    if let Some(cache) = cache {
        let _uninterrupted = interrupt::hold_off();
        cache.store(target, &profile).unwrap_or_else(uncached);
    }
    Ok(profile)
}
