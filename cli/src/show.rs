//! `harden show`: looks at a stock file, an output, a profile or a log, and changes none of them.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use harden_analysis::{Profile, shown};
use harden_elf::printable;
use serde_json::json;

use crate::analyse::{Ingredients, Recording, analyse};
use crate::keyed::Keying;
use crate::loading::Loading;
use crate::masking::Masking;
use crate::output::{self, Format};
use crate::progress::Progress;
use crate::report::{Report, ReportFile};
use crate::review;

#[derive(clap::Args)]
pub struct Args {
    /// A program or library, stock or hardened, a profile, or a log of violations
    input: PathBuf,
    /// For a stock file: a profile or a log of violations to plan with; repeatable
    #[arg(long = "profile", value_name = "FILE")]
    profiles: Vec<PathBuf>,
    #[command(flatten)]
    workloads: crate::workload::Args,
    #[command(flatten)]
    masking: Masking,
    #[command(flatten)]
    keying: Keying,
    /// Also write the result as JSON or HTML, by the file's extension
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    loading: Loading,
}

impl Args {
    fn asks_for_plan(&self) -> bool {
        !self.profiles.is_empty()
            || !self.workloads.is_empty()
            || self.masking.mask
            || self.keying.keyed_heap.is_some()
            || !self.loading.sandboxed.is_empty()
    }
}

pub fn run(args: &Args, format: Format, progress: &Progress) -> Result<ExitCode> {
    let at = shown(&args.input);
    // Where the input cannot be read at all, opening it as an image says so best.
    let is_readable = args.input.is_file() && std::fs::File::open(&args.input).is_ok();
    let recording = is_readable.then(|| Recording::open(&args.input));
    if let Some(recording) = recording.transpose()?.flatten() {
        ensure!(
            !args.asks_for_plan() && args.report.is_none(),
            "{at}: is not a program or a library; leave out --keyed-heap, --mask, --profile, --run, --sandbox and --report"
        );
        match recording {
            Recording::Profile(profile) => show_profile(&profile, format)?,
            Recording::Workload(workload) => crate::trace::show(&workload, format)?,
            Recording::Log(log) => review::show(&args.input, &log, format)?,
        }
        return Ok(ExitCode::SUCCESS);
    }
    let image = args.loading.open(&args.input)?;
    let in_use = args.profiles.iter().chain([&args.input]);
    let file = args
        .report
        .as_ref()
        .map(|path| ReportFile::check(path, in_use))
        .transpose()?;
    let report = if image.version_note(harden_runtime::NOTE_PREFIX).is_some() {
        ensure!(
            !args.asks_for_plan(),
            "{at}: is already hardened; give --keyed-heap, --mask, --profile, --run and --sandbox with the original"
        );
        crate::bundle::report(&crate::bundle::folder_of(&image))?
    } else {
        let ingredients = Ingredients {
            loading: &args.loading,
            profiles: &args.profiles,
            workloads: &args.workloads,
            logs_violations: false,
            masking: &args.masking,
            keying: &args.keying,
        };
        Report::of_plan(&analyse(image, &ingredients, progress)?)
    };
    file.map(|file| file.stage(&report)?.place()).transpose()?;
    progress.finish();
    output::print(format, &report, |out| report.write_details(out))?;
    Ok(ExitCode::SUCCESS)
}

fn show_profile(profile: &Profile, format: Format) -> Result<()> {
    let accesses = || profile.accesses.values();
    let secret_objects = profile
        .allocations
        .values()
        .filter(|o| o.contents.tags.any());
    let counts = [
        ("blocks", profile.blocks.len()),
        (
            "secret_loads",
            accesses().filter(|a| a.loaded.any()).count(),
        ),
        (
            "secret_stores",
            accesses().filter(|a| a.stored.any()).count(),
        ),
        (
            "accesses_to_secret_objects",
            accesses().filter(|a| !a.sites.is_empty()).count(),
        ),
        ("allocation_sites", profile.sites.len()),
        ("secret_call_chains", secret_objects.count()),
        ("long_term_sites", profile.needs.sites.len()),
        ("secret_global_words", profile.secret_globals.len()),
        ("tagged_bytes_written_out", profile.tagged_output as usize),
    ];
    let mut result = json!({"schema": 1, "kind": "profile", "images": profile.images});
    for (name, count) in counts {
        result[name] = count.into();
    }
    output::print(format, &result, |out| {
        for image in &profile.images {
            writeln!(
                out,
                "Profile of {} ({})",
                printable(&image.soname),
                printable(&image.sha256)
            )?;
        }
        let mut rows = counts.iter();
        rows.try_for_each(|(name, count)| writeln!(out, "  {:<28}{count}", name.replace('_', " ")))
    })
}
