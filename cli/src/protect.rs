//! The main command: the whole pipeline, from a stock file to a hardened one.

mod plan_id;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail};
use harden_analysis::linked::is_static;
use harden_analysis::shown;
use harden_elf::Image;
use harden_rewriter::domain::{self, Output, Settings};

use crate::analyse::{Analysis, Ingredients, analyse};
use crate::keyed::Keying;
use crate::loading::Loading;
use crate::masking::Masking;
use crate::output::{self, Format};
use crate::progress::Progress;
use crate::publish::Destination;
use crate::report::{Report, ReportFile};
use plan_id::plan_id;

// clap lists no members for a group with flattened fields, and would never find this one given.
#[derive(clap::Args)]
#[group(args = [
    "run", "secret", "public", "input", "output", "libs_path", "profiles", "on_violation",
    "violation_log", "report", "modules", "excluded", "sysroot", "mask", "mask_generator", "fallback",
    "sandboxed", "lockdown", "keyed_heap",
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

pub fn run(args: &Args, format: Format, progress: &Progress) -> Result<ExitCode> {
    let input = args.loading.open(&args.input)?;
    let destination = Destination::check(&args.output, &input, args.libs_path.as_deref())?;
    let log = LogPath::check(args, destination.is_privileged())?;
    check_options(args, &input)?;
    let in_use = args.profiles.iter().chain([&args.input, &args.output]);
    let report_file = (args.report.as_ref()).map(|path| ReportFile::check(path, in_use));
    let report_file = report_file.transpose()?;

    let mut analysis = analyse(input, &args.ingredients(), progress)?;
    destination.spares(&analysis)?;

    progress.step("Rewriting");
    let plan_id = plan_id(&analysis, args)?;
    let settings = args.settings(&plan_id, &destination, log.as_ref());
    let outputs = rewrite_and_verify(&mut analysis, &settings)?;

    let report = describe(args, &analysis, &outputs, log.as_ref(), &settings)?;
    // A disk that has no room for the report must leave the earlier output too.
    let report_file = report_file.map(|file| file.stage(&report)).transpose()?;
    let withheld = destination.publish(&outputs, &report)?;
    report_file.map(|staged| staged.place()).transpose()?;

    progress.finish();
    let warnings = withheld.into_iter().chain(report.warning_lines());
    let warnings = warnings.chain(crate::unbundled::warnings(&analysis));
    warnings.for_each(|warning| progress.warn(&warning));
    print_summary(args, &report, format)?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn ingredients(&self) -> Ingredients<'_> {
        Ingredients {
            loading: &self.loading,
            profiles: &self.profiles,
            workloads: &self.workloads,
            logs_violations: self.on_violation == OnViolation::Log,
            masking: &self.masking,
            keying: &self.keying,
        }
    }

    fn settings<'a>(
        &self,
        plan_id: &'a str,
        destination: &'a Destination,
        log: Option<&'a LogPath>,
    ) -> Settings<'a> {
        Settings {
            plan_id,
            folder: destination.named_folder(),
            is_privileged: destination.is_privileged(),
            log: log.map(|log| log.for_runtime.as_path()),
            falls_back: self.fallback.is_some(),
            locks_down: self.lockdown,
        }
    }
}

/// Where the output logs violations.
struct LogPath {
    for_user: PathBuf,
    /// Absolute, or from the runtime's own folder.
    for_runtime: PathBuf,
}

impl LogPath {
    /// `None` if violations end the process.
    fn check(args: &Args, is_privileged: bool) -> Result<Option<Self>> {
        match (args.on_violation, &args.violation_log) {
            (OnViolation::Abort, None) => Ok(None),
            (OnViolation::Abort, Some(path)) => bail!(
                "{}: would never be written; add --on-violation log",
                shown(path)
            ),
            (OnViolation::Log, Some(path)) => Ok(Some(Self {
                for_user: path.clone(),
                for_runtime: std::path::absolute(path)?,
            })),
            (OnViolation::Log, None) if args.libs_path.is_some() || is_privileged => bail!(
                "{}: cannot log beside itself, with privileges or --libs-path; give --violation-log",
                shown(&args.output)
            ),
            (OnViolation::Log, None) => {
                let mut name = args.output.file_name().unwrap_or_default().to_owned();
                name.push(".violations");
                Ok(Some(Self {
                    for_user: args.output.with_file_name(&name),
                    for_runtime: Path::new("..").join(name),
                }))
            }
        }
    }
}

fn check_options(args: &Args, input: &Image) -> Result<()> {
    let falls_back = args.fallback.is_some();
    if falls_back && is_static(input) {
        bail!(
            "{}: is statically linked, and page permissions need a C library apart from the \
             program; leave out --fallback, or give a dynamically linked build",
            shown(&args.input)
        );
    }
    if args.lockdown {
        let is_keyed = args.keying.keyed_heap.is_some();
        crate::lockdown::check(input, falls_back, is_keyed, &args.loading)?;
    }
    Ok(())
}

fn rewrite_and_verify(analysis: &mut Analysis, settings: &Settings) -> Result<Vec<Output>> {
    let attempt = |analysis: &Analysis| {
        let outputs = domain::rewrite(&analysis.target, &analysis.plan, settings)?;
        crate::verify::outputs(analysis, &outputs)?;
        anyhow::Ok(outputs)
    };
    match attempt(analysis) {
        // Nobody asked for what was only inferred, so the libraries are protected without it.
        Err(cause) if analysis.workload.is_none() && !analysis.plan.program.files.is_empty() => {
            analysis.plan.drop_inferred(&analysis.target, &cause);
            attempt(analysis)
        }
        result => result,
    }
}

fn describe(
    args: &Args,
    analysis: &Analysis,
    outputs: &[Output],
    log: Option<&LogPath>,
    settings: &Settings,
) -> Result<Report> {
    let log = log.map(|log| log.for_user.as_path());
    let mut report = Report::of_outputs(analysis, outputs, log, settings);
    report.options = crate::options::given();
    report.sysroot = args.loading.sysroot_folder()?;
    Ok(report)
}

fn print_summary(args: &Args, report: &Report, format: Format) -> Result<()> {
    output::print(format, report, |out| {
        report.write_summary(out, &args.output)?;
        args.libs_path
            .iter()
            .try_for_each(|path| writeln!(out, "It runs once that folder is at {}", shown(path)))
    })
}
