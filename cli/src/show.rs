//! `harden show`: looks at a stock file, an output or a profile, and changes none of them.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use harden_analysis::{Profile, shown};
use harden_elf::{Image, printable};
use harden_rewriter::domain::libraries_folder;
use serde_json::json;

use crate::analyse::analyse;
use crate::output::{self, Format};
use crate::progress::Progress;
use crate::report::Report;

#[derive(clap::Args)]
pub struct Args {
    /// A program or library, stock or hardened, or a profile
    input: PathBuf,
}

pub fn run(
    args: &Args,
    models: &[PathBuf],
    format: Format,
    progress: &Progress,
) -> Result<ExitCode> {
    if is_profile(&args.input) {
        show_profile(&args.input, format)?;
        return Ok(ExitCode::SUCCESS);
    }
    let image = Image::open(&args.input)?;
    let report = if image.version_note(harden_runtime::NOTE_PREFIX).is_some() {
        // Only the runtime itself names no folder, and it lies in that folder.
        let folder = libraries_folder(&image).unwrap_or_default();
        Report::open(&harden_elf::origin(&image).join(folder))?
    } else {
        Report::of_plan(&analyse(image, models, progress)?)
    };
    progress.finish();
    output::print(format, &report, |out| report.write_details(out))?;
    Ok(ExitCode::SUCCESS)
}

fn is_profile(path: &Path) -> bool {
    let mut start = [0; 32];
    // Opening a FIFO would wait for a writer.
    path.is_file()
        && File::open(path).is_ok_and(|mut file| file.read_exact(&mut start).is_ok())
        && Profile::is_json(&start)
}

fn show_profile(path: &Path, format: Format) -> Result<()> {
    let read = || Profile::from_json(&fs::read(path)?);
    let profile = read().with_context(|| shown(path))?;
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
