//! The main command: the whole pipeline, from a stock file to a hardened one.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use harden_analysis::digest;
use harden_elf::Image;
use harden_rewriter::domain;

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
    crate::verify::outputs(target, &outputs)?;
    let report = Report::of_outputs(&analysis, &outputs);
    destination.publish(&outputs, &report)?;

    progress.finish();
    for warning in report.warning_lines() {
        progress.warn(&warning);
    }
    crate::unbundled::warnings(target).for_each(|warning| progress.warn(&warning));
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
