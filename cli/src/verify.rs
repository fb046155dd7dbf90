//! `harden verify`, and the same checks on files that are about to be written.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use harden_analysis::shown;
use harden_elf::{Image, printable};
use harden_gadget_check::verify::{Subject, Verdict, verify};
use harden_rewriter::domain::Output;
use harden_runtime::{NOTE_PREFIX, SONAME};
use serde::Serialize;

use crate::analyse::Analysis;
use crate::leaks::{self, Leaks};
use crate::loading::Loading;
use crate::output::{self, Format, counted};
use crate::progress::Progress;
use crate::{bundle, workload};

#[derive(clap::Args)]
pub struct Args {
    /// A file that the main command or `degadget` wrote; with --run, a stock program too
    output: PathBuf,
    #[command(flatten)]
    workloads: workload::Args,
    #[command(flatten)]
    loading: Loading,
}

#[derive(Serialize)]
struct Report {
    schema: u32,
    clean: bool,
    files: Vec<File>,
    #[serde(skip_serializing_if = "Option::is_none")]
    leaks: Option<Leaks>,
}

#[derive(Serialize)]
struct File {
    path: String,
    #[serde(flatten)]
    verdict: Verdict,
}

pub fn run(args: &Args, format: Format, progress: &Progress) -> Result<ExitCode> {
    let image = Image::open(&args.output)?;
    let verdicts = if image.version_note(NOTE_PREFIX).is_some() {
        bundle::warnings(&image).for_each(|warning| progress.warn(&warning));
        bundle::verify(&image)?
    } else if !args.workloads.is_empty() {
        Vec::new()
    } else {
        let alone = Subject {
            bytes: image.bytes(),
            stock: None,
            runtime: None,
        };
        let verdict = verify(alone).with_context(|| shown(&args.output))?;
        vec![(args.output.clone(), verdict)]
    };
    let files = verdicts.into_iter().map(|(path, verdict)| File {
        path: path.to_string_lossy().into_owned(),
        verdict,
    });
    let files: Vec<_> = files.collect();
    let check = || leaks::check(image, &args.workloads, &args.loading, progress);
    let leaks = (!args.workloads.is_empty()).then(check).transpose()?;
    let report = Report {
        schema: 1,
        clean: files.iter().all(|file| file.verdict.problems.is_empty())
            && leaks.as_ref().is_none_or(Leaks::is_clean),
        files,
        leaks,
    };
    output::print(format, &report, |out| report.write(out))?;
    Ok(ExitCode::from(u8::from(!report.clean)))
}

/// Stops a wrong file from being written. `input` names what it was made from.
pub fn before_writing(input: &Path, subject: Subject) -> Result<()> {
    let verdict = verify(subject).with_context(|| shown(input))?;
    if let Some(problem) = verdict.problems.first() {
        bail!(
            "{}: its rewritten form fails verification ({}), so nothing was written; \
             please report this",
            shown(input),
            printable(&problem.to_string())
        );
    }
    Ok(())
}

pub fn outputs(analysis: &Analysis, outputs: &[Output]) -> Result<()> {
    let runtime = outputs.iter().find(|o| o.name.as_deref() == Some(SONAME));
    outputs.iter().try_for_each(|output| {
        let stock = match &output.name {
            None => Some(&analysis.target.input),
            Some(name) => analysis
                .bundled()
                .find(|file| file.0 == name)
                .map(|file| file.1),
        };
        let subject = Subject {
            bytes: &output.bytes,
            stock: stock.map(Image::bytes),
            runtime: runtime.map(|runtime| &runtime.bytes[..]),
        };
        before_writing(stock.map_or(Path::new(SONAME), Image::path), subject)
    })
}

impl Report {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        for File { path, verdict } in &self.files {
            let path = printable(path);
            for problem in &verdict.problems {
                writeln!(out, "{path}: {}", printable(&problem.to_string()))?;
            }
            if verdict.problems.is_empty() {
                writeln!(out, "{path}: ok{}", summary(verdict))?;
            }
        }
        let problems = self.files.iter().map(|file| file.verdict.problems.len());
        match problems.sum() {
            0 if self.leaks.is_some() => {}
            0 => writeln!(out, "No problems")?,
            count => writeln!(out, "{}", counted(count, "problem"))?,
        }
        self.leaks.iter().try_for_each(|leaks| leaks.write(out))
    }
}

fn summary(verdict: &Verdict) -> String {
    let counts = [
        (verdict.gates, "gate"),
        (verdict.guarded_xrstors, "guarded XRSTOR"),
        (verdict.stubs, "stub"),
        (verdict.rewritten_instructions, "rewritten instruction"),
        (verdict.retargeted_instructions, "retargeted instruction"),
        (verdict.masked_instructions, "masked instruction"),
    ];
    let parts = counts.iter().filter(|(count, _)| *count > 0);
    let parts: Vec<_> = parts.map(|&(count, noun)| counted(count, noun)).collect();
    match parts.is_empty() {
        true => String::new(),
        false => format!(" ({})", parts.join(", ")),
    }
}
