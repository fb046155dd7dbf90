//! The main command: the whole pipeline, from a stock file to a hardened one.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use harden_analysis::{digest, shown};
use harden_elf::Image;
use harden_rewriter::domain::{self, Output};

use crate::analyse::{Analysis, analyse};
use crate::output::{self, Format};
use crate::progress::Progress;
use crate::publish::Destination;
use crate::report::Report;

/// As `runtime/tables.h` expects.
const PLAN_ID_SIZE: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// The program or library to protect; it is never changed
    input: PathBuf,
    /// Where to write the result; its libraries go to OUTPUT.libs/
    #[arg(long, short)]
    output: PathBuf,
}

pub fn run(
    args: &Args,
    models: &[PathBuf],
    format: Format,
    progress: &Progress,
) -> Result<ExitCode> {
    let input = Image::open(&args.input)?;
    let destination = Destination::check(&args.output, &input)?;
    let analysis = analyse(input, models, progress)?;
    destination.spares(&analysis.target)?;

    progress.step("Rewriting");
    let Analysis { target, plan, .. } = &analysis;
    let outputs = domain::rewrite(target, plan, &plan_id(&analysis), destination.folder_name())?;
    outputs
        .iter()
        .try_for_each(|file| check_sequences(file, args))?;
    let report = Report::of_outputs(&analysis, &outputs);
    destination.publish(&outputs, &report)?;

    progress.finish();
    for warning in report.warning_lines() {
        progress.warn(&warning);
    }
    output::print(format, &report, |out| {
        report.write_summary(out, &args.output)
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Names all that the runtime's tables and the libraries' stubs depend on.
fn plan_id(
    Analysis {
        target, profile, ..
    }: &Analysis,
) -> String {
    let parts = [
        &profile.to_json(),
        target.model.text.as_bytes(),
        harden_runtime::LIBRARY,
        env!("CARGO_PKG_VERSION").as_bytes(),
    ];
    digest(parts.map(digest).concat().as_bytes())[..PLAN_ID_SIZE].to_owned()
}

/// The checker shares no code with the pass that it checks.
fn check_sequences(file: &Output, args: &Args) -> Result<()> {
    let name = file
        .name
        .as_ref()
        .map_or(args.output.clone(), PathBuf::from);
    let findings = harden_gadget_check::scan_elf(&file.bytes).with_context(|| shown(&name))?;
    if let Some(finding) = findings.iter().find(|finding| !finding.safe) {
        bail!(
            "{}: an unsafe {} sequence would remain at {:#x}, so nothing was written; \
             please report this",
            shown(&name),
            finding.kind,
            finding.vaddr
        );
    }
    Ok(())
}
