//! The main command: the whole pipeline, from a stock file to a hardened one.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail};
use harden_analysis::linked::is_static;
use harden_analysis::plan::Program;
use harden_analysis::plan::keyed::Keyed;
use harden_analysis::{digest, shown};
use harden_rewriter::domain;
use harden_runtime::mask::Generator;

use crate::analyse::{Analysis, Ingredients, analyse};
use crate::keyed::Keying;
use crate::loading::Loading;
use crate::masking::Masking;
use crate::output::{self, Format};
use crate::progress::Progress;
use crate::publish::Destination;
use crate::report::{Report, ReportFile};

/// As `runtime/tables.h` expects.
const PLAN_ID_SIZE: usize = 32;

// clap lists no members for a group with flattened fields, and would never find this one given.
#[derive(clap::Args)]
#[group(args = ["run", "secret", "public", 
    "input", "output", "libs_path", "profiles", "on_violation", "violation_log", "report", "modules", "excluded",
    "sysroot", "mask", "mask_generator", "fallback", "sandboxed", "lockdown", "keyed_heap",
])]
pub struct Args {
    /// The program or library to protect; it is never changed
    input: PathBuf,
    /// Where to write the result; its libraries go to OUTPUT.libs/
    #[arg(long, short)]
    output: PathBuf,
    /// The absolute path that OUTPUT.libs will have once installed; for a program that is setuid,
    /// setgid or has capabilities
    #[arg(long, value_name = "DIR")]
    libs_path: Option<PathBuf>,
    /// A profile to use in place of tracing, or a log of violations to add gates for; repeatable
    #[arg(long = "profile", value_name = "FILE")]
    profiles: Vec<PathBuf>,
    #[command(flatten)]
    workloads: crate::workload::Args,
    #[command(flatten)]
    masking: Masking,
    #[command(flatten)]
    keying: Keying,
    /// What an access to protected memory from the wrong code does
    #[arg(long, value_enum, default_value_t)]
    on_violation: OnViolation,
    /// Where the output logs violations [default: OUTPUT.violations, wherever OUTPUT is then]
    #[arg(long, value_name = "FILE")]
    violation_log: Option<PathBuf>,
    /// Let the output run where it gets no protection keys; by default it stops with a message
    #[arg(long, value_enum)]
    fallback: Option<Fallback>,
    /// Filter the system calls that bypass protection keys, in the program and all that it starts
    #[arg(long)]
    lockdown: bool,
    /// Also write what was protected as JSON or HTML, by the file's extension
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    loading: Loading,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
enum OnViolation {
    /// End the process
    #[default]
    Abort,
    /// Record it and allow it; for staging, since nothing is then protected
    Log,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Fallback {
    /// Use page permissions: slower, and a domain is open to all threads while one is inside
    Mprotect,
}

/// The log's path as the user is told it, and as the runtime finds it from its own folder.
fn log_paths(args: &Args, is_privileged: bool) -> Result<Option<(PathBuf, PathBuf)>> {
    if args.on_violation == OnViolation::Abort {
        if let Some(path) = &args.violation_log {
            bail!(
                "{}: would never be written; add --on-violation log",
                shown(path)
            );
        }
        return Ok(None);
    }
    Ok(Some(match &args.violation_log {
        Some(path) => (path.clone(), std::path::absolute(path)?),
        None if args.libs_path.is_some() || is_privileged => bail!(
            "{}: cannot log beside itself, with privileges or --libs-path; give --violation-log",
            shown(&args.output)
        ),
        None => {
            let mut name = args.output.file_name().unwrap_or_default().to_owned();
            name.push(".violations");
            (
                args.output.with_file_name(&name),
                Path::new("..").join(name),
            )
        }
    }))
}

fn rewrite(analysis: &Analysis, settings: &domain::Settings) -> Result<Vec<domain::Output>> {
    let outputs = domain::rewrite(&analysis.target, &analysis.plan, settings)?;
    crate::verify::outputs(analysis, &outputs)?;
    Ok(outputs)
}

pub fn run(args: &Args, format: Format, progress: &Progress) -> Result<ExitCode> {
    let input = args.loading.open(&args.input)?;
    let destination = Destination::check(&args.output, &input, args.libs_path.as_deref())?;
    let log = log_paths(args, destination.is_privileged())?;
    let falls_back = args.fallback.is_some();
    if falls_back && is_static(&input) {
        bail!(
            "{}: is statically linked, and page permissions need a C library apart from the \
             program; leave out --fallback, or give a dynamically linked build",
            shown(&args.input)
        );
    }
    if args.lockdown {
        crate::lockdown::check(
            &input,
            falls_back,
            args.keying.keyed_heap.is_some(),
            &args.loading,
        )?;
    }
    let in_use = args.profiles.iter().chain([&args.input, &args.output]);
    let report_file = args
        .report
        .as_ref()
        .map(|path| ReportFile::check(path, in_use))
        .transpose()?;
    let ingredients = Ingredients {
        loading: &args.loading,
        profiles: &args.profiles,
        workloads: &args.workloads,
        logs_violations: log.is_some(),
        masking: &args.masking,
        keying: &args.keying,
    };
    let mut analysis = analyse(input, &ingredients, progress)?;
    destination.spares(&analysis)?;

    progress.step("Rewriting");
    let settings = domain::Settings {
        plan_id: &plan_id(&analysis, log.is_some(), falls_back, args.lockdown)?,
        folder: destination.named_folder(),
        is_privileged: destination.is_privileged(),
        log: log.as_ref().map(|paths| paths.1.as_path()),
        falls_back,
        locks_down: args.lockdown,
    };
    let outputs = match rewrite(&analysis, &settings) {
        // Nobody asked for what was only inferred, so the libraries are protected without it.
        Err(cause) if analysis.workload.is_none() && !analysis.plan.program.files.is_empty() => {
            let warning = Program::not_inferred(&analysis.target, &cause);
            analysis.plan.warnings.push(warning);
            analysis.plan.program = Program::default();
            if let Some(scope) = analysis.plan.keyed.as_ref().map(|keyed| keyed.scope) {
                analysis.plan.keyed =
                    Some(Keyed::plan(&analysis.target, &analysis.plan.program, scope));
            }
            rewrite(&analysis, &settings)?
        }
        result => result?,
    };
    let mut report = Report::of_outputs(
        &analysis,
        &outputs,
        log.as_ref().map(|paths| paths.0.as_path()),
        &settings,
    );
    report.options = crate::options::given();
    report.sysroot = args.loading.sysroot_folder()?;
    // A disk that has no room for the report must leave the earlier output too.
    let report_file = report_file.map(|file| file.stage(&report)).transpose()?;
    let withheld = destination.publish(&outputs, &report)?;
    report_file.map(ReportFile::place).transpose()?;

    progress.finish();
    withheld.inspect(|warning| progress.warn(warning));
    for warning in report.warning_lines() {
        progress.warn(&warning);
    }
    crate::unbundled::warnings(&analysis).for_each(|warning| progress.warn(&warning));
    output::print(format, &report, |out| {
        report.write_summary(out, &args.output)?;
        args.libs_path
            .iter()
            .try_for_each(|path| writeln!(out, "It runs once that folder is at {}", shown(path)))
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Names all that the runtime's tables and the libraries' stubs depend on.
fn plan_id(
    Analysis {
        target,
        profile,
        workload,
        plan,
        log,
    }: &Analysis,
    logs_violations: bool,
    falls_back: bool,
    locks_down: bool,
) -> Result<String> {
    let models: String = target.models.iter().map(|m| m.text.as_str()).collect();
    let parts = [
        &profile.to_json(),
        &serde_json::to_vec(&(&log.violations, logs_violations))?,
        &serde_json::to_vec(workload)?,
        models.as_bytes(),
        harden_runtime::LIBRARY,
        harden_runtime::embedded::LIBRARY,
        env!("CARGO_PKG_VERSION").as_bytes(),
    ];
    let mut named = parts.map(digest).concat();
    named.extend(plan.mask.map(Generator::name));
    named.extend(falls_back.then(|| digest(harden_runtime::FALLBACK_LIBRARY)));
    named.extend(locks_down.then(|| digest(harden_runtime::LOCKDOWN_LIBRARY)));
    if let Some(keyed) = &plan.keyed {
        named.push_str(keyed.scope.name());
        named.push_str(&digest(harden_runtime::keyed::library(true, true)));
    }
    if !target.sandboxed.is_empty() {
        named.extend(target.sandboxed.names());
        named.push_str(&digest(&serde_json::to_vec(&log.loans)?));
        named.push_str(&digest(harden_runtime::sandbox::LIBRARY));
    }
    Ok(digest(named.as_bytes())[..PLAN_ID_SIZE].to_owned())
}
