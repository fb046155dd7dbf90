//! From an input to its plan, for the main command and for `show`.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, anyhow, bail, ensure};
use harden_analysis::trace::{self, Cache};
use harden_analysis::violations::Log;
use harden_analysis::{Model, Plan, Profile, Target, shown};
use harden_elf::{Image, printable};
use tempfile::TempDir;

use crate::interrupt;
use crate::progress::Progress;

pub struct Analysis {
    pub target: Target,
    pub profile: Profile,
    pub plan: Plan,
    pub log: Log,
}

/// What goes into a plan, besides the input.
pub struct Ingredients<'a> {
    pub models: &'a [PathBuf],
    /// Traced profiles and logs of violations.
    pub profiles: &'a [PathBuf],
    pub logs_violations: bool,
}

pub enum Recording {
    Profile(Box<Profile>),
    Log(Log),
}

impl Recording {
    /// `None` if the file is something else.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let read = || -> Result<Option<Self>> {
            // Opening a FIFO would wait for a writer.
            if !fs::metadata(path)?.is_file() {
                return Ok(None);
            }
            let mut start = Vec::new();
            File::open(path)?.take(64).read_to_end(&mut start)?;
            Ok(if Profile::is_json(&start) {
                Some(Self::Profile(Box::new(Profile::from_json(&fs::read(
                    path,
                )?)?)))
            } else if Log::is_log(&start) {
                Some(Self::Log(Log::parse(&fs::read(path)?)?))
            } else {
                None
            })
        };
        read().with_context(|| shown(path))
    }
}

/// The merged profiles, if there are any, and the merged logs.
fn read_recordings(target: &Target, paths: &[PathBuf]) -> Result<(Option<Profile>, Log)> {
    let (mut merged, mut logs): (Option<Profile>, _) = (None, Log::default());
    for path in paths {
        let at = shown(path);
        ensure!(
            path.exists(),
            "{at}: no such file; give --profile a profile or a log of violations"
        );
        match Recording::open(path)? {
            Some(Recording::Log(log)) => {
                log.check_sources(target).context(at)?;
                logs.add(log);
            }
            Some(Recording::Profile(profile)) => {
                trace::check_images(target, &profile).context(at)?;
                match &mut merged {
                    Some(all) => all.merge(*profile),
                    None => merged = Some(*profile),
                }
            }
            None => bail!(
                "{at}: is neither a profile nor a log of violations; give --profile a file that \
                 harden or a program under --on-violation log wrote"
            ),
        }
    }
    Ok((merged, logs))
}

pub fn analyse(input: Image, ingredients: &Ingredients, progress: &Progress) -> Result<Analysis> {
    ensure!(
        !input.needed().is_empty() || input.soname().is_some(),
        "{}: nothing to protect: it is statically linked; use a build that loads its crypto \
         library dynamically, since this version has no --secret and --run for a program's own \
         secrets",
        shown(input.path())
    );
    let models = ingredients.models.iter().map(|path| Model::open(path));
    let models = models.chain(Model::built_in().into_iter().map(Ok));
    let target = Target::load(input, models.collect::<Result<_>>()?)?;
    let (given, log) = read_recordings(&target, ingredients.profiles)?;
    let profile = given.map_or_else(|| find_profile(&target, progress), Ok)?;
    let plan = Plan::make(&target, &profile, &log, ingredients.logs_violations)?;
    Ok(Analysis {
        target,
        profile,
        plan,
        log,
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
