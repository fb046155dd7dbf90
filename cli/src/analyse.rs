//! From an input to its plan, for the main command and for `show`.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, anyhow, bail, ensure};
use harden_analysis::plan::Warning;
use harden_analysis::plan::keyed::Scope;
use harden_analysis::profile::Workload;
use harden_analysis::trace::{self, Cache};
use harden_analysis::violations::Log;
use harden_analysis::{Model, Plan, Profile, Target, shown};
use harden_elf::{Image, printable};
use harden_limits::{self as limits, ReadError};
use tempfile::TempDir;

use crate::interrupt;
use crate::keyed::Keying;
use crate::loading::Loading;
use crate::masking::Masking;
use crate::progress::Progress;

pub struct Analysis {
    pub target: Target,
    pub profile: Profile,
    pub workload: Option<Workload>,
    pub plan: Plan,
    pub log: Log,
}

impl Analysis {
    /// The stock files that have a rewritten copy in the folder of libraries, by its name.
    pub fn bundled(&self) -> impl Iterator<Item = (&str, &Image)> {
        let members = (self
            .target
            .members
            .iter()
            .chain(&self.target.sandboxed.libraries))
        .map(|m| (m.soname.as_str(), &m.image));
        let own = self.plan.program.files.iter().skip(1);
        let checked = self.plan.keyed.iter().flat_map(|keyed| &keyed.libraries);
        let checked = checked.map(|(name, image)| (name.as_str(), image));
        members
            .chain(own.map(|file| (file.name.as_str(), &file.image)))
            .chain(checked)
    }
}

/// What goes into a plan, besides the input.
pub struct Ingredients<'a> {
    pub loading: &'a Loading,
    /// Traced profiles and logs of violations.
    pub profiles: &'a [PathBuf],
    pub workloads: &'a crate::workload::Args,
    pub logs_violations: bool,
    pub masking: &'a Masking,
    pub keying: &'a Keying,
}

pub enum Recording {
    Profile(Box<Profile>),
    Workload(Box<Workload>),
    Log(Log),
}

impl Recording {
    /// `None` if the file is something else.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let read = || -> Result<Option<Self>> {
            let file = match limits::open(path) {
                Err(ReadError::NotAFile(_)) => return Ok(None),
                opened => opened?,
            };
            let mut start = Vec::new();
            (&file).take(64).read_to_end(&mut start)?;
            let whole = |limit| limits::read_rest(&file, start.clone(), limit);
            Ok(if Profile::is_json(&start) {
                let profile = Profile::from_json(&whole(limits::PROFILE)?)?;
                Some(Self::Profile(Box::new(profile)))
            } else if Workload::is_json(&start) {
                let workload = Workload::from_json(&whole(limits::PROFILE)?)?;
                Some(Self::Workload(Box::new(workload)))
            } else if Log::is_log(&start) {
                Some(Self::Log(Log::parse(&whole(limits::LOG)?)?))
            } else {
                None
            })
        };
        read().with_context(|| shown(path))
    }
}

fn read_workloads(
    loading: &Loading,
    target: &mut Target,
    paths: &[PathBuf],
) -> Result<Vec<Workload>> {
    let mut workloads = Vec::new();
    for path in paths.iter().filter(|path| path.exists()) {
        if let Some(Recording::Workload(workload)) = Recording::open(path)? {
            workload.check(target).with_context(|| shown(path))?;
            loading.add_opened(target, &workload)?;
            workloads.push(*workload);
        }
    }
    Ok(workloads)
}

/// The merged profiles of each model that has any, and the merged logs.
fn read_recordings(target: &Target, paths: &[PathBuf]) -> Result<(Vec<Option<Profile>>, Log)> {
    let (mut merged, mut logs) = (vec![None::<Profile>; target.models.len()], Log::default());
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
                match &mut merged[trace::model_for(target, &profile).context(at)?] {
                    Some(all) => all.merge(*profile),
                    none => *none = Some(*profile),
                }
            }
            Some(Recording::Workload(_)) => {}
            None => bail!(
                "{at}: is neither a profile nor a log of violations; give --profile a file that \
                 harden or a program under --on-violation log wrote"
            ),
        }
    }
    Ok((merged, logs))
}

pub fn analyse(input: Image, ingredients: &Ingredients, progress: &Progress) -> Result<Analysis> {
    let Ingredients { loading, .. } = *ingredients;
    let mask = ingredients.masking.generator(&input)?;
    ensure!(
        mask.is_none() || loading.sandboxed.is_empty(),
        "--sandbox: cannot be combined with --mask; leave out one of the two"
    );
    let mut target = loading.load(input)?;
    let scope = ingredients.keying.scope(&target, mask.is_some())?;
    let mut workloads = read_workloads(loading, &mut target, ingredients.profiles)?;
    // A mistake in the other files should not wait for the workloads.
    let mut recordings = read_recordings(&target, ingredients.profiles)?;
    if !ingredients.workloads.is_empty() {
        let known = target.models.len();
        workloads.push(
            ingredients
                .workloads
                .record(&mut target, loading, progress)?,
        );
        if target.models.len() > known {
            recordings = read_recordings(&target, ingredients.profiles)?;
        }
    }
    let (profiles, log) = recordings;
    let is_old = profiles.iter().flatten().any(Profile::lacks_dependents)
        || workloads.iter().any(Workload::lacks_dependents);
    if mask.is_some() && is_old {
        target.warnings.push(Warning::new(
            "--profile",
            "one was made by an earlier harden, so short values that depend on a secret may stay \
             unmasked; trace again",
        ));
    }
    let workload = workloads.into_iter().reduce(|mut all, other| {
        all.merge(other);
        all
    });
    let profile = profile_of_models(&mut target, profiles, progress)?;
    let logs_violations = ingredients.logs_violations;
    let mut plan = Plan::make(
        &target,
        &profile,
        workload.as_ref(),
        &log,
        logs_violations,
        mask,
    )?;
    if let Some(scope) = scope {
        plan.key_heap(&target, scope);
    }
    let protects_own = plan
        .program
        .secrets
        .iter()
        .any(|s| s.exposed_because.is_none());
    if target.members.is_empty()
        && target.sandboxed.is_empty()
        && !protects_own
        && scope != Some(Scope::All)
    {
        bail!(workload.map_or_else(
            || nothing_to_protect(&target),
            |_| nothing_held(&target, &plan)
        ));
    }
    Ok(Analysis {
        target,
        profile,
        workload,
        plan,
        log,
    })
}

/// Traces the models for which no profile is `given`, and gives up those that fail, if it may.
fn profile_of_models(
    target: &mut Target,
    given: Vec<Option<Profile>>,
    progress: &Progress,
) -> Result<Profile> {
    let (mut all, mut model) = (Profile::new(Vec::new()), 0);
    for given in given {
        let alone = target.alone(model);
        let is_essential = target.is_essential(&target.models[model]);
        let traced = given.map_or_else(|| find_profile(&alone, progress), Ok);
        let usable = traced.and_then(|profile| {
            if !is_essential {
                Plan::make(&alone, &profile, None, &Log::default(), false, None)?;
            }
            Ok(profile)
        });
        match usable {
            Ok(profile) => {
                all.append(profile);
                model += 1;
            }
            Err(error) if is_essential => return Err(error),
            Err(error) => {
                interrupt::yield_if_interrupted();
                target.give_up(model, &format!("{error:#}"));
            }
        }
    }
    Ok(all)
}

fn nothing_held(target: &Target, plan: &Plan) -> String {
    let mut causes = plan
        .program
        .secrets
        .iter()
        .filter_map(|s| s.exposed_because.as_deref());
    let cause = causes.next().unwrap_or(
        "no secret stayed in its memory; check --secret and --public, and give a workload that uses one",
    );
    format!(
        "{}: nothing to protect: {}",
        shown(target.input.path()),
        printable(cause)
    )
}

fn nothing_to_protect(target: &Target) -> String {
    let input = &target.input;
    let cause = match target.left_out.first() {
        Some(warning) => format!("{}: {}", warning.file, warning.text),
        None if input.needed().is_empty() && input.soname().is_none() => {
            "it is statically linked".to_owned()
        }
        None => {
            let known: Vec<String> = (Model::built_in().into_iter())
                .flat_map(|model| model.libraries)
                .collect();
            format!("it does not load {}", known.join(" or "))
        }
    };
    format!(
        "{}: nothing to protect: {}. For its own secrets, give --secret and --run; for a module \
         that it loads, --with; for another library, a --model; for its heap alone, --keyed-heap=all",
        shown(input.path()),
        printable(&cause)
    )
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
    let name = printable(&target.models[0].name);
    let total = target.models[0].driver.workloads.len();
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
